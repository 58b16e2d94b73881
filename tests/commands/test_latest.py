"""`latest` on the real runs, whole, copied and damaged."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import DATA, LONG_AGO, PROGRAM, REAL_RUNS, backdate, ckptflow

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
DAMAGE = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "last byte cut": lambda path: path.write_bytes(path.read_bytes().rstrip(b"\n")[:-1]),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "pointer": lambda path: path.write_bytes(LFS_POINTER),
}
# For each run: files of its latest save that a resume needs, and the save before it.
NEEDED = {
    "hf-deepspeed": (
        ["*states.pt", "trainer_state.json", "latest", "scheduler.pt"],
        "checkpoint-10",
    ),
    "hf-lora": (["adapter_*", "optimizer.pt", "scheduler.pt", "trainer_state*"], "checkpoint-10"),
    "hf-sharded": (["model*", "optimizer.pt", "scheduler.pt", "trainer_state*"], "checkpoint-8"),
    "hf-trainer": (["model*", "optimizer.pt", "scheduler.pt", "trainer_state*"], "checkpoint-40"),
    "keras": (["*.keras"], "cp-0003.weights.h5"),
    "lightning": (["*.ckpt"], "epoch=3-step=20-val_loss=0.296-v1.ckpt"),
    "orbax": (["state/manifest.ocdbt", "state/d/*", "state/_METADATA", "data/metadata"], "150"),
    "tf-manager": (["*"], "ckpt-1100"),
    "tf-ranks": (["*"], "rank_00/iter_ckpt_rank_00-2000"),
    "tf-sharded": (["*"], "ckpt-20"),
    "tf1-saver": (["*.index", "*.data*"], "model.ckpt-200"),
    "torch-dcp": (["*"], "step-10"),
    "torch-plain": (["*"], "model_step_150.pt"),
}


def expectation(name):
    expected = json.loads((DATA / f"runs/{name}.expected.json").read_text())
    latest = expected["latest"] or "model-03-5.57.keras"  # Keras has no answer of its own
    return expected, list(latest.values()) if isinstance(latest, dict) else [latest]


@pytest.mark.parametrize("name", REAL_RUNS)
@pytest.mark.quick_cases(4)
def test_the_latest_survives_any_copy(real_run, tmp_path, name):
    original, (_, latest) = real_run(name), expectation(name)
    subprocess.run(["cp", "-r", original, tmp_path / "copy"], check=True)
    slow = shutil.copytree(original, tmp_path / "slow")
    for number, path in enumerate(sorted(map(str, slow.rglob("*")))):
        os.utime(path, (LONG_AGO + 3600 * number,) * 2)

    for folder in (original, tmp_path / "copy", slow):
        assert ckptflow("latest", folder).path == folder / latest[0]
        result = ckptflow("check", folder, "--json").json
        assert [row["name"] for row in result["checkpoints"] if row["is_latest"]] == latest
        assert result["findings"] == [] or (name, folder) == ("lightning", original)


@pytest.mark.parametrize("name", REAL_RUNS)
@pytest.mark.quick_cases(5)
def test_damage_to_the_latest_falls_back_to_the_save_before(real_run, name):
    folder, (expected, latest) = real_run(name), expectation(name)
    patterns, before = NEEDED[name]
    files = [folder / f for c in expected["checkpoints"] if c["name"] in latest for f in c["files"]]
    needed = [file for file in files if any(map(file.match, patterns))]
    assert needed

    for file in needed:
        data, status = file.read_bytes(), file.stat()
        for how, damage in DAMAGE.items():
            damage(file)
            assert ckptflow("latest", folder).path == folder / before, (file, how)
            file.write_bytes(data)
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_ranks(real_run):
    folder = real_run("tf-ranks")
    assert ckptflow("latest", folder, "--rank", 1).path.name == "iter_ckpt_rank_01-2500"
    ckptflow("latest", folder, "--rank", 2, status=2)

    for file in folder.glob("rank_01/*-2500.*"):
        file.unlink()

    assert ckptflow("latest", folder, "--rank", 0).path.name == "iter_ckpt_rank_00-2000"
    findings = ckptflow("check", folder, "--json", "--settle", 0).json["findings"]
    assert sorted(finding["kind"] for finding in findings) == ["dangling_pointer", "rank_lag"]


def test_a_per_rank_run_raises_a_finding_once(tmp_path):
    times = [LONG_AGO + 600 * n + (9000 if n > 5 else 0) for n in range(10)]
    for rank in range(3):
        lines = [f'all_model_checkpoint_paths: "ckpt-{n}"' for n in range(10)]
        lines += [f"all_model_checkpoint_timestamps: {time + rank}" for time in times]
        (tmp_path / f"run/rank_{rank}").mkdir(parents=True)
        text = "\n".join(['model_checkpoint_path: "ckpt-9"', *lines])
        (tmp_path / f"run/rank_{rank}/checkpoint").write_text(text)

    result = ckptflow("check", "run", "--json").json

    assert [(f["kind"], f["step"]) for f in result["findings"]] == [("timestamp_gap", 6)]
    assert [row["rank"] for row in result["checkpoints"] if row["is_latest"]] == [0, 1, 2]


def test_exit_statuses(trainer):
    assert ckptflow("latest", trainer.folder, status=1).out == ""
    trainer.folder.mkdir()
    assert ckptflow("latest", trainer.folder, status=1).out == ""
    trainer.save(10, resumable=False)
    assert "weights only" in ckptflow("latest", trainer.folder, status=3).err
    trainer.path(20).mkdir()
    assert ckptflow("latest", trainer.folder, status=3).out == ""


def test_a_long_run_falls_back_past_many_broken_saves(trainer):
    trainer.save(*range(1, 80))
    for step in range(21, 80):
        trainer.path(step, "optimizer.pt").write_bytes(b"PK")
    backdate(trainer.path(3) / "trainer_state.json", trainer.clock + 999)

    assert ckptflow("latest", trainer.folder).path == trainer.path(20)


@pytest.mark.parametrize("arguments", [("latest", "exp"), ("--help",)])
def test_light_commands_import_no_heavy_library(trainer, arguments, default_timers):
    trainer.save(1)
    profiled = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}

    done = subprocess.run([*PROGRAM, *arguments], env=profiled, capture_output=True, text=True)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "cyclopts" in imported
    assert not imported & {"prefect", "great_expectations", "boto3", "pyarrow", "pydantic", "numpy"}


def test_it_starts_without_the_stores_and_the_catalog():
    code = "import sys, ckptflow.commands.latest; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert {"ckptflow.stores.base", "ckptflow.catalog"}.isdisjoint(loaded)
