"""`metrics_from`: each pass gives saves their values from the run's logs."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ckptflow.config.loading import load_settings
from ckptflow.errors import UsageError
from ckptflow.watching import looking
from tests.commands.test_score_files import TRUTH, by_attempt, unpack
from tests.sources.conftest import bucket  # noqa: F401
from tests.support import PROGRAM, PROJECT, Trainer, contents, names
from tests.watching.support import job

slow = pytest.mark.slow
QUICK = 'timers = { quiet = "0.5s", writer = "0.1s" }'
BEST = '[expire]\nkeep_best = 1\nmetric = "{}"\nmin_keep = 1\n'


def configure(logs="log.jsonl", more=""):
    Path("ckptflow.toml").write_text(f'metrics_from = "{logs}"\n{more}')


def log(*rows, mode="a", metric="acc"):
    with open("exp/log.jsonl", mode) as file:
        file.writelines(f'{{"step": {step}, "{metric}": {value}}}\n' for step, value in rows)


def values(archive, metric="acc"):
    return {row["step"]: row["value"] for row in archive.table("metrics", metric=metric)}


def test_a_log_that_changes_alone_is_read_before_retention_and_then_passes_are_idle(
    folder_archive, trainer
):
    folder_archive("archive", trainer.save(10, 20, 30, 40).folder)
    trainer.remove(10, 20, 30)
    configure(more=BEST.format("acc"))
    log((10, 0.5), (20, 0.4))
    folder_archive.run("exp")
    assert folder_archive.stored_names() == names(10, 30, 40)

    log((30, 0.6))
    folder_archive.run("exp")
    before = contents(folder_archive.location)
    folder_archive.run("exp")

    assert folder_archive.stored_names() == names(30, 40)
    assert contents(folder_archive.location) == before


@slow
def test_it_corrects_its_own_values_and_no_others(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20).folder)
    folder_archive("score", "exp@10", "acc=0.9")
    configure()
    for value in (0.1, 0.2):
        log((10, value), (20, value), mode="w")
        log((10, 7), metric="eval_loss")
        folder_archive.run("exp")

        assert values(folder_archive) == {10: 0.9, 20: value}
        assert values(folder_archive, "eval_loss") == {10: 1, 20: 1}


@slow
@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("logs_first", [False, True])
def test_after_a_restart_by_hand_each_attempt_has_its_own_values_at_every_moment(
    folder_archive, trainer, mode, is_dense, logs_first
):
    configure()
    right = {(1, 10): 10, (1, 20): 20, (1, 30): 30, (2, 20): -20, (2, 30): -30}
    trainer.save(10, 20, 30)
    log(*((n, n) for n in range(1, 31) if is_dense or n % 10 == 0))
    folder_archive.run("exp")
    log(mode=mode)
    again = Trainer(trainer.folder, seed=1, clock=trainer.clock)

    for step in (20, 30):
        rows = [(n, -n) for n in range(step - 9, step + 1) if is_dense or n == step]
        for is_logging in (logs_first, not logs_first):
            log(*rows) if is_logging else again.save(step)
            folder_archive.run("exp")
            assert by_attempt(folder_archive, "acc").items() <= right.items()

    assert by_attempt(folder_archive, "acc") == right


@slow
@pytest.mark.parametrize("text", [None, "\0garbage"])
def test_without_a_readable_log_saves_are_uploaded_and_wait(
    folder_archive, trainer, monkeypatch, text
):
    """The trainer has the metric for some saves, and the log has it for all."""
    configure("log.csv", BEST.format("eval_loss"))
    trainer.save(10, loss=0.5).save(20, loss=None).save(30, 40)
    if text:
        Path("exp/log.csv").write_text(text)

    assert "metrics_from: " in folder_archive("run", "--direct", "exp").err
    assert "metrics_from: " not in folder_archive("run", "--direct", "exp").err
    trainer.remove(10, 20, 30)
    later = time.time() + 30 * 86400
    monkeypatch.setattr("ckptflow.runs.workspace.Workspace.now", lambda _: later)
    folder_archive.run("exp")
    assert folder_archive.stored_names() == names(10, 20, 40)
    assert "until a pass has read its log" in folder_archive("expire", "exp").out

    Path("exp/log.csv").write_text("step,eval_loss\n20,0.1\n")
    folder_archive.run("exp")
    assert folder_archive.stored_names() == names(20, 40)


@slow
def test_a_log_that_is_lost_holds_saves_in_the_archive_but_not_on_the_disk(
    folder_archive, trainer, monkeypatch
):
    rules = 'keep_best = 1, metric = "acc", min_keep = 1'
    configure(more=f"allow_same_disk = true\nprune = {{ {rules} }}\n" + BEST.format("acc"))
    trainer.save(10, 20, 30)
    log((10, 0.5))
    folder_archive.run("exp")
    os.remove("exp/log.jsonl")
    folder_archive.run("exp")
    assert trainer.steps == [10, 20, 30]

    later = time.time() + 8 * 86400
    monkeypatch.setattr("ckptflow.runs.workspace.Workspace.now", lambda _: later)
    for _ in range(2):
        folder_archive.run("exp")

    assert (trainer.steps, folder_archive.stored_names()) == ([10, 30], names(10, 20, 30))


@slow
@pytest.mark.parametrize("logs", ["metrics.csv", "../events*", "version_*/metrics.csv"])
def test_each_of_lightnings_versions_reads_its_own_log(folder_archive, monkeypatch, logs):
    unpack("lightning")
    monkeypatch.setenv("CKPTFLOW_METRICS_FROM", logs)

    folder_archive.run("lightning")

    saves = {row["version"]: row for row in folder_archive.table("checkpoints")}
    rows = folder_archive.table("metrics", metric="val_bias")
    found = {f"{row['run']}/{saves[row['version']]['name']}": row["value"] for row in rows}
    assert found == pytest.approx({k: v for k, v in TRUTH.items() if k.startswith("lightning/")})


@slow
def test_a_run_in_a_bucket_has_its_log_there(folder_archive, trainer, bucket):  # noqa: F811
    uri = bucket.upload(trainer.save(10, 20).folder, "exp/checkpoints")
    configure("logs/*.jsonl", 'settle = "0s"')
    os.mkdir("logs")
    for step in (10, 20):
        Path(f"logs/{step}.jsonl").write_text(f'{{"step": {step}, "acc": {step}}}')
        bucket.upload(Path("logs"), "exp/logs")
        folder_archive.run(uri, "--name", "exp")

    assert values(folder_archive) == {10: 10, 20: 20}
    pattern = f"{bucket.uri}/exp/logs/2*"
    assert "checkpoint-20 of exp" in folder_archive("score", "exp", "--from", pattern).out


@slow
def test_exec_reads_what_the_job_logs_as_it_ends(folder_archive):
    configure(more=QUICK)
    script = """save(10); print('{"step": 10, "acc": 0.5}', file=open("out/log.jsonl", "a"))"""
    line = *PROGRAM, "exec", "out", "--archive", folder_archive.location, "--", *job(script)

    subprocess.run(line, check=True, env=os.environ | {"PYTHONPATH": str(PROJECT)})

    assert values(folder_archive) == {10: 0.5}


@slow
def test_a_log_that_grows_at_every_look_draws_ever_fewer_passes(
    trainer, monkeypatch, default_timers
):
    configure()
    trainer.save(10)
    looker, now, passes = looking.Looker(load_settings(), ["exp"], None), 0, []
    monkeypatch.setattr(looking.time, "monotonic", lambda: now)
    for now in [*range(0, 400, 2), *range(2000, 2500, 20)]:
        if now < 400 or now == 2400:
            log((now, 0))
        looker.look_closely()
        passes += [now] * bool(looker.look().changed)

    assert 3 < sum(at < 400 for at in passes) < 10
    assert [at for at in passes if at > 2000] == [2400]


def test_it_is_one_path_or_a_list_and_a_source_may_have_its_own(monkeypatch):
    configure("a.csv", '[sources.x]\npath = "x"\nmetrics_from = "tb"')

    def of_the_source():
        return (settings := load_settings()).for_source(settings.sources["x"]).metrics_from

    assert (load_settings().metrics_from, of_the_source()) == (("a.csv",), ("tb",))
    monkeypatch.setenv("CKPTFLOW_METRICS_FROM", '["b", "c"]')
    assert of_the_source() == ("b", "c")
    configure("s3://all/runs.csv")
    with pytest.raises(UsageError, match="must be a path"):
        load_settings()


@slow
def test_of_several_hosts_the_first_reads_its_log(folder_archive):
    configure(more=QUICK)
    script = """echo '{"step": 1, "acc": 0.5}' > "$3/log.jsonl"; "$0" "$@" """

    def launch(node):
        os.makedirs(folder := f"host{node}/out")
        where = "--name", "exp", "--node", f"{node}/2", "--archive", folder_archive.location
        host = sys.executable, "-m", "tests.hosts.job", folder, str(node), "2", "1", "pause=0"
        variables = os.environ | {"PYTHONPATH": str(PROJECT), "CKPTFLOW_HOST": f"h{node}"}
        line = *PROGRAM, "exec", folder, *where, "--", "sh", "-c", script, *host
        return subprocess.Popen(line, env=variables)

    assert [each.wait() for each in [launch(0), launch(1)]] == [0, 0]
    assert values(folder_archive) == {1: 0.5}


@pytest.mark.slow
def test_a_full_path_counts_only_for_the_run_that_it_can_be_meant_for(folder_archive, tmp_path):
    for run in ("tree/a", "tree/b", "alone"):
        Trainer(tmp_path / run).save(10)
    for name, value in {"tree/a/own.csv": 1, "outside.csv": 2}.items():
        (tmp_path / name).write_text(f"step,wins{value}\n10,{value}\n")
    paths = [f"{tmp_path}/tree/*/own.csv", f"{tmp_path}/outside.csv"]
    (tmp_path / "ckptflow.toml").write_text(f"metrics_from = {paths}")

    folder_archive.run("tree")
    (tmp_path / "ckptflow.toml").write_text(f"metrics_from = {paths[1:]}")
    folder_archive.run("alone")

    scores = [(row["run"], row["value"]) for row in folder_archive.table("metrics", is_score=True)]
    assert sorted(scores) == [("alone", 2), ("tree/a", 1)]
