"""Forks, names and scores where a wrong choice is near."""

import math
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ckptflow.commands.resume import resume
from ckptflow.config.loading import load_settings
from ckptflow.errors import CkptflowError
from ckptflow.model.nodes import parse_node
from ckptflow.model.starts import Launch
from ckptflow.runs.workspace import Workspace
from tests.formats.builders import lightning_file
from tests.hosts.support import Cluster
from tests.support import LONG_AGO, PROGRAM, Archive, Trainer, backdate, torch_file
from tests.watching.saving import save
from tests.watching.support import job

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _quick_starts(monkeypatch):
    for name in ("QUIET", "WRITER"):
        monkeypatch.setenv(f"CKPTFLOW_TIMERS__{name}", "0.5s")


def start(archive, folder="out", parent=None, told=True, name=None, **more):
    """What `exec` does before the job. If `told`, its command has {checkpoint}."""
    workspace = Workspace(load_settings(None, archive=archive.location))
    more |= {"parent": parent, "takes_a_path": told, "finds_its_saves": not told}
    return resume(workspace, folder, name, launch=Launch("exec", workspace.now()), **more)


def based(archive):
    for step in (100, 200, 300, 400):
        backdate(save(step, "base", weight=step / 10), LONG_AGO + step * 6)
    archive("archive", "base")


def put(path, data, at=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    os.utime(path, (at or time.time() - 30,) * 2)


def state(step, **more):
    optimizer = {"state": {0: {"step": 1}}, "param_groups": [{"lr": 0.1}]}
    return torch_file({"step": step, "model": {"w": [step]}, "optimizer": optimizer, **more})


def execute(archive, folder, flags, script, *words):
    line = [
        *PROGRAM,
        "exec",
        folder,
        *flags,
        "--archive",
        archive.location,
        "--",
        *job(script, *words),
    ]
    return subprocess.run(line, capture_output=True, text=True, timeout=100)


LIGHTNING = """
import glob, shutil
top, step = sys.argv[1:]
print(sorted(glob.glob(f"{top}/lightning_logs/*/checkpoints/*.ckpt")))
new = f"{top}/lightning_logs/version_{len(glob.glob(f'{top}/lightning_logs/*'))}/checkpoints"
os.makedirs(new)
shutil.copyfile(f"{step}.blob", f"{new}/epoch=0-step={step}.ckpt")
"""


def test_a_parent_in_version_folders_is_put_where_the_trainer_looks(archive):
    for step in (20, 30):
        Path(f"{step}.blob").write_bytes(lightning_file(step))
    execute(archive, "base", ["--name", "base"], LIGHTNING, "base", "20")
    done = execute(archive, "out", ["--name", "f", "--from", "base@20"], LIGHTNING, "out", "30")
    assert "step=20.ckpt" in done.stdout
    assert {row["run"] for row in archive.table("checkpoints")} == {"base", "f"}


def test_a_fork_gets_last_ckpt_as_a_rollback_does(archive):
    for i, s in enumerate((10, 20, 30)):
        put(f"base/epoch={i}-step={s}.ckpt", lightning_file(s, i), LONG_AGO + i * 600)
    put("base/last.ckpt", lightning_file(30, 2), LONG_AGO + 1201)
    archive("archive", "base")
    done = execute(archive, "out", ["--from", "base@20"], "print(os.path.exists('out/last.ckpt'))")
    assert (done.returncode, done.stdout.strip()) == (0, "True")


def test_unpin_of_one_step_leaves_the_name_of_another(archive):
    for i, s in enumerate((100, 200, 300, 400)):
        put("exp/last.pt", state(s), LONG_AGO + i * 600)
        archive("archive", "exp")
    archive("pin", "exp@200", "--as", "prod")
    archive("unpin", "exp@100")
    archive("expire", "exp", "--keep-last", 1, "--min-keep", 1, "--apply")
    assert 200 in [row["step"] for row in archive.table("checkpoints") if row["archive_uri"]]


@pytest.mark.parametrize(
    "metric,first", [("elo", ["--mode", "min"]), ("wins", []), ("reward_loss", [])]
)
def test_the_mode_that_was_given_last_holds(archive, metric, first):
    trainer = Trainer("exp").save(10, 20, 30, 40)
    archive("archive", "exp")
    trainer.remove(10, 20, 30)
    archive("archive", "exp")
    for step, value in {10: 1, 20: 9, 30: 5, 40: 4}.items():
        archive("score", f"exp@{step}", f"{metric}={value}", *first)
    archive("score", "exp@20", f"{metric}=9", "--mode", "max")
    archive("expire", "exp", "--keep-best", 1, "--metric", metric, "--min-keep", 1, "--apply")
    assert "checkpoint-20" in archive.stored_names()


def test_the_parents_copy_is_not_the_forks_best(archive):
    Trainer("base").save(100, 200, loss=0.1)
    archive("archive", "base")
    start(archive, parent="base@200", told=False)
    trainer = Trainer("out", seed=3, clock=time.time() - 10)
    for step, loss in {210: 2, 220: 0.5, 230: 0.9, 240: 1}.items():
        trainer.save(step, loss=loss, after=1)
    archive.run("out")
    trainer.remove(200, 210, 220, 230)
    archive.run("out")
    archive("expire", "out", "--keep-best", 1, "--metric", "eval_loss", "--min-keep", 1, "--apply")
    assert "checkpoint-220" in archive.stored_names()


def test_a_job_with_unknown_state_below_is_not_sent_back(archive, parent="base@200"):
    based(archive)
    start(archive, parent=parent, name="f")
    put("out/state/agent_state.bson", os.urandom(3 << 20))
    archive.run("out", "--name", "f")
    with pytest.raises(CkptflowError):
        start(archive, parent=parent, name="f")


def test_a_save_that_a_host_has_yet_to_send_is_not_given_up(
    archive, monkeypatch, parent="base@200"
):
    monkeypatch.setenv("CKPTFLOW_TIMERS__LEASE", "0.4s")
    for rank in (0, 1):
        put(f"base/step_200/rank{rank}.pt", state(200, r=rank), LONG_AGO)
    archive("archive", "base")
    cluster = Cluster(archive)
    cluster.clock = time.time() - 20

    def one(n):
        try:
            return start(
                archive, str(cluster.disks[n]), parent, name="exp", node=parse_node(f"{n}/2", {})
            ).path
        except CkptflowError as error:
            return f"refused: {error}"

    with ThreadPoolExecutor(2) as pool:
        assert all("step_200" in str(path) for path in pool.map(one, (0, 1)))
        cluster.save(210, after=1)
        cluster(0, "archive")
        given = list(pool.map(one, (0, 1)))
    assert not any("step_200" in str(each) for each in given)


def test_on_bad_stop_holds_for_a_fork(archive, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_ON_BAD", "stop")
    based(archive)
    start(archive, parent="base@200")
    save(210, "out", weight=math.nan)
    archive.run("out", status=None)
    with pytest.raises(CkptflowError):
        start(archive, parent="base@200")


def test_a_copy_that_was_thrown_away_makes_no_fork(archive):
    based(archive)
    archive("restore", "base@200", "--copy", "--to", "out")
    for each in Path("out").iterdir():
        shutil.rmtree(each)
    assert start(archive).path is None  # "starting from scratch"
    save(500, "out", weight=math.nan)
    archive.run("out", status=None)
    assert start(archive, fresh=True).path is None
    archive("forget", "base")


def test_fresh_in_a_folder_of_fetched_weights(archive):
    based(archive)
    archive("restore", "base", "--step", 200, "--weights-only", "--to", "out")
    assert archive("resume", "out", "--fresh").out.strip() == ""


def test_a_parent_of_many_ranks(archive):
    for rank in range(40):
        put(f"base/ckpt_step200_rank{rank}.pt", state(200, r=rank), LONG_AGO)
    archive("archive", "base")
    assert start(archive, parent="base@200", told=False).path


def test_latest_means_one_save_for_restore_and_score(archive):
    trainer = Trainer("exp").save(10, 20)
    archive("archive", "exp")
    trainer.save(30)
    evaluated = archive("restore", "exp@latest", "--copy", "--to", "c").path.name
    assert evaluated in archive("score", "exp@latest", "acc=1").out


def test_weights_only_is_about_the_parent(archive):
    based(archive)
    start(archive, parent="base@200", weights_only=True)
    Trainer("out", clock=time.time() - 100).save(10, after=1).save(20, after=1, resumable=False)
    archive.run("out", status=None)
    assert start(archive, parent="base@200", weights_only=True).path.name == "checkpoint-10"


def test_the_parent_stays_if_a_pickle_holds_its_path(archive):
    based(archive)
    given = start(archive, parent="base@200", weights_only=True).path
    put("out/epoch=0-step=5.ckpt", lightning_file(5, hyper_parameters={"pretrained": str(given)}))
    archive.run("out")
    start(archive, parent="base@200", weights_only=True)
    assert given.exists()


def test_reaching_the_parents_step_is_no_finding(archive):
    for step in (1, 2):
        backdate(save(step, "base", weight=step), LONG_AGO + 600 * step)
    archive("archive", "base")
    for step in (1, 2):
        start(archive, parent="base@2", told=False)
        save(step, "out", weight=10 + step)
        time.sleep(0.3)
        archive.run("out", status=None)
    assert archive.open_findings() == []


def test_a_lost_list_of_runs_does_not_free_the_parent(archive):
    based(archive)
    start(archive, parent="base@200", name="f")
    os.remove(Path(archive.location, "runs.json"))
    archive("rebuild")
    archive("forget", "base", "--apply", status=2)


def test_a_job_that_ignores_a_fetched_copy_is_stopped(archive):
    based(archive)
    archive("restore", "base", "--copy", "--to", "out")
    script = "for s in (10, 20, 30): save(s, weight=s / 10); time.sleep(1.5)"
    done = execute(archive, "out", [], script, "--resume", "{checkpoint}")
    assert done.returncode == 3


def test_a_private_parent_in_any_archive(location):
    archive = Archive(location)
    for step in (100, 200, 300):
        backdate(folder := save(step, "base", weight=step), LONG_AGO + step)
        (folder / "model.safetensors").chmod(0o600)
    archive.run("base")
    shutil.rmtree("base")
    archive("finish", "base", "--gone")

    given = start(archive, parent="base@100").path
    archive("expire", "base", "--keep-last", 1, "--min-keep", 1, "--apply")

    assert (given / "model.safetensors").stat().st_mode & 0o777 == 0o600
    assert archive.stored_names() == ["checkpoint-100", "checkpoint-300"]
    assert (
        archive("diff", "base@100", "base@200", "--json").json["tensors"][0]["norm_change"] == 100
    )
