"""The five functions."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ckptflow
from ckptflow.errors import CkptflowError, UsageError
from tests.support import contents, names


def test_a_run_from_its_first_start_to_a_restore(trainer, tmp_path):
    at = {"archive": tmp_path / "archive"}
    at["archive"].mkdir()
    assert ckptflow.resume(trainer.folder, name="one", **at) is None
    assert ckptflow.latest(trainer.folder) is None

    trainer.save(20, loss=0.5).save(30, 10)
    assert [finding["kind"] for finding in ckptflow.check(trainer.folder)["findings"]] == [
        "step_reset"
    ]
    [run] = ckptflow.archive(trainer.folder, **at)["runs"]
    assert (run["run"], sorted(run["uploaded"])) == ("one", names(10, 20, 30))
    assert ckptflow.latest(trainer.folder, **at) == trainer.path(30)  # the job began from nothing
    with pytest.raises(CkptflowError, match="has the higher step"):  # the folder cannot tell
        ckptflow.latest(trainer.folder)

    best = contents(trainer.path(20))
    shutil.rmtree(trainer.folder)
    assert ckptflow.resume(str(trainer.folder), name="one", **at) == trainer.path(30)
    assert contents(ckptflow.restore("one", "back", best="eval_loss", copy=True, **at)) == best


def test_they_raise_where_a_command_fails(trainer):
    trainer.save(10).path(10, "model.safetensors").write_bytes(b"cut")
    Path("ckptflow-archive").mkdir()

    for function in (ckptflow.latest, ckptflow.resume, ckptflow.archive):
        with pytest.raises(CkptflowError, match="checkpoint-10"):
            function(trainer.folder)
    with pytest.raises(UsageError, match="no run 'other'"):
        ckptflow.restore("other", "back")


def test_resume_speaks_and_imports_no_prefect(trainer):
    script = "import sys, ckptflow; ckptflow.archive('exp'); ckptflow.resume('exp')"
    script += "; assert callable(ckptflow.archive) and 'prefect' not in sys.modules"
    trainer.save(10)

    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, "")
    assert "ckptflow: Resuming exp from checkpoint-10" in done.stderr
