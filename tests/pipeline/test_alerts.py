"""Webhooks, `on_archived` and the monitor, all without Prefect."""

import json
import sys
import threading
import time
from pathlib import Path

import pytest

from ckptflow.commands.monitor import monitor
from ckptflow.commands.run import run_pass
from ckptflow.config.loading import load_settings
from ckptflow.expectations.stage import validate
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.unknown import strays_in
from tests.commands.test_health import Floats
from tests.flows.conftest import receiver  # noqa: F401
from tests.flows.support import eventually
from tests.support import Archive, Trainer, ckptflow, names, torch_file
from tests.watching.saving import save

RECORD = "import json, os, sys; print(json.dumps(sys.argv[1:]), file=open('calls', 'a'))"


@pytest.fixture
def archive(tmp_path):
    return Archive(tmp_path / "ckptflow-archive")


@pytest.fixture
def webhook(receiver, monkeypatch):  # noqa: F811
    monkeypatch.setenv("CKPTFLOW_WEBHOOK", receiver.url)
    monkeypatch.setattr("ckptflow.notify.webhook.RETRY_DELAYS", [0, 0])
    return receiver


def set_hook(*arguments, then=""):
    command = [sys.executable, "-S", "-c", f"{RECORD}; {then}", *arguments]
    Path("ckptflow.toml").write_text(f"on_archived = {json.dumps(command)}")


def calls():
    lines = Path("calls").read_text().splitlines() if Path("calls").exists() else []
    Path("calls").unlink(missing_ok=True)
    return [json.loads(line) for line in lines]


def test_a_webhook_is_retried_and_told_once(archive, trainer, webhook):
    archive.run(trainer.save(10, 20).folder)
    trainer.save(5)

    webhook.refusals = [503, 500, 429]
    result = archive("run", "--direct", trainer.folder)
    assert (webhook.messages, "answered 429" in result.err) == ([], True)
    assert "secret" not in result.err
    webhook.refusals = [503]
    for _ in range(2):
        archive.run(trainer.folder)

    [message] = webhook.messages
    assert "step_reset in exp, checkpoint-5: the step fell" in message["text"]
    assert message["finding"]["remedy"] in message["text"]


def test_archive_tells_of_a_nan_once(archive, webhook):
    save(10, weight=1.0), save(20, weight=float("nan"))
    webhook.refusals = [503] * 3

    for _ in range(3):
        archive("archive", "out")
    assert webhook.kinds == ["bad_values"]
    archive.run("out")

    assert webhook.kinds == ["bad_values"]
    assert archive.open_findings() == [("bad_values", "checkpoint-20")]


def test_archive_leaves_a_users_expectations_to_the_suite(archive, trainer, webhook):
    kind, limits = "expect_column_values_to_be_between", {"column": "step", "min_value": 15}
    Path("mine.json").write_text(json.dumps({"expectations": [{"type": kind, "kwargs": limits}]}))
    Path("ckptflow.toml").write_text('expectations = "mine.json"')
    archive.run(trainer.save(10, 20).folder)
    both = [(kind, "checkpoint-10"), ("step_reset", "checkpoint-5")]

    archive("archive", trainer.save(5).folder)
    assert archive.open_findings() == both
    archive.run(trainer.folder)

    assert archive.open_findings() == sorted([*both, (kind, "checkpoint-5")])
    assert webhook.kinds.count("step_reset") == 1


def test_one_cause_is_one_message(archive, trainer, webhook):
    archive.run(trainer.save(10, 20).folder)

    for step in (30, 40, 50, 60, 70):
        archive.run(trainer.save(step, loss=1.0 if step in (50, 60) else float("nan")).folder)

    kinds = [kind for kind, _ in archive.open_findings()]
    assert kinds.count("nonfinite_metric") == 3
    assert [message["finding"]["step"] for message in webhook.messages] == [30, 70]


def test_the_hook_runs_for_each_new_save_that_is_not_bad(archive, tmp_path):
    trainer = Floats(tmp_path / "a {step} $HOME")
    archive.run(trainer.save(10).folder)
    set_hook("{run}", "step={step}", "{uri}", "{path}", "{other}")

    trainer.save(20)
    trainer.save(30, scale=float("nan"))
    archive.run(trainer.folder)

    [row] = archive.table("checkpoints", step=20)
    run, path = trainer.folder.name, str(trainer.path(20))
    assert calls() == [[run, "step=20", row["archive_uri"], path, "{other}"]]
    trainer.path(20, "eval_results.json").write_text("{}")
    archive.run(trainer.folder)
    assert calls() == []


def test_a_hook_is_owed_until_it_has_succeeded(archive, trainer, monkeypatch):
    set_hook("{step}", then="sys.exit(sys.argv[1] == '10' and not os.path.exists('mended'))")
    with monkeypatch.context() as killed:
        killed.setattr("ckptflow.notify.outbox.Outbox.hand_over", lambda *arguments: False)
        archive.run(trainer.save(10, 20).folder)

    assert "ended with status 1" in archive("run", "--direct", trainer.folder).err
    assert calls() == [["10"], ["20"]]
    Path("mended").touch()
    archive("archive", trainer.save(30).folder)
    archive.run(trainer.folder)
    assert calls() == [["10"], ["30"]]


def test_what_an_earlier_release_has_told_is_not_told_again(archive, trainer, webhook):
    set_hook("{step}")
    archive.run(trainer.save(10, 20).folder)
    archive.run(trainer.save(5).folder)
    assert (calls(), webhook.kinds) == ([["10"], ["20"], ["5"]], ["step_reset"])
    for whom, fields in (("posted", ("findings", "revision")), ("hook", ("saves", "stored"))):
        archive.store.delete([f"catalog/_passes/{whom}/all.json"])
        [key] = archive.store.list(f"catalog/_passes/{whom}/")
        note = json.loads(archive.store.get(key))
        archive.store.put(key, json.dumps({name: note[name] for name in fields}).encode())

    archive.run(trainer.save(15).folder)

    assert (calls(), webhook.kinds) == ([["15"]], ["step_reset"])


def test_a_save_in_parts_is_handed_over_once(archive, tmp_path):
    set_hook("{step}")
    (tmp_path / "gan").mkdir()
    for step, part in [(1, "generator"), (1, "discriminator"), (2, "generator")]:
        (tmp_path / f"gan/{part}_{step}.pt").write_bytes(torch_file({"step": step, part: 1}))

    archive.run("gan")
    assert calls() == [["1"]]
    (tmp_path / "gan/discriminator_2.pt").write_bytes(torch_file({"step": 2}))
    archive.run("gan")
    assert calls() == [["2"]]


def test_a_hook_is_no_shell_line():
    Path("ckptflow.toml").write_text('on_archived = "echo {path}"')

    assert "on_archived: is a list of arguments" in ckptflow("check", ".", status=2).err


def test_uploads_do_not_wait_for_the_suite(archive, tmp_path):
    runs = [str(Trainer(tmp_path / name).save(20, 30, 10).folder) for name in "ab"]

    def slow(parsed):
        eventually(lambda: len(archive.keys("/manifests/")) == 6, "the uploads")
        assert threading.current_thread() is not threading.main_thread()
        assert archive.table("checkpoints") == []
        return validate(parsed)

    assert run_pass(Workspace(load_settings()), runs, validate=slow).errors == []
    assert archive.open_findings() == [("step_reset", "checkpoint-10")] * 2


def test_a_scheduled_source_need_not_have_saved(tmp_path):
    Path("ckptflow.toml").write_text('[sources.a]\npath = "a"\nevery = "1m"')

    assert "holds no save" in ckptflow("run", "--direct").err
    Path("a").mkdir()
    Path("a/train.log").write_text("starting")
    ckptflow("run", "--direct")
    ckptflow("run", "--direct", "b", status=2)


def test_the_monitor_notices_a_machine_that_has_vanished(archive, trainer, webhook):
    def look(minutes):
        workspace = Workspace(load_settings(), clock=lambda: time.time() + 60 * minutes)
        result = monitor(workspace, validate=validate)
        assert result.errors == []
        return [finding.kind for _, finding in result.findings], result.runs[0].skipped

    trainer.clock = time.time() - 2400
    archive("archive", trainer.save(20, 30, 40, 10).folder)
    trainer.remove(20, 30, 40, 10)

    assert look(1) == (["step_reset"], False)
    assert look(2) == (["step_reset"], True)
    assert look(60) == (["step_reset", "stalled"], False)
    assert look(61) == (["step_reset", "stalled"], True)
    assert webhook.kinds == ["step_reset", "stalled"]
    assert archive.stored_names() == names(20, 30, 40, 10)
    archive("archive", trainer.save(15, after=60).folder)
    assert "stalled" not in look(2)[0]


@pytest.mark.parametrize(
    ("looks", "missed"),
    [
        ([(10, 20), (50, 60), (90, 100)], [50, 90]),
        ([(10, 20), (50,)], [50]),
        ([(10, 50, 60, 70), (70, 80)], []),  # thinned before the first look
        ([(10, 20), (20, 70), (70, 120), (120, 170)], []),  # a new stride
        ([(10, 20), (27,), (30,), (40,)], []),
        ([(10, 20, 30), (20, 30, 15), (15, 25)], []),
    ],
)
def test_saves_that_came_and_went_unseen(archive, trainer, looks, missed):
    for steps in looks:
        present = trainer.steps
        trainer.save(*(step for step in steps if step not in present))
        trainer.remove(*(step for step in present if step not in steps))
        archive("archive", trainer.folder)

    archive.run(trainer.folder)

    found = archive.table("findings", kind="saves_missed", resolved_at=None)
    assert [finding["step"] for finding in found] == missed


def test_a_save_that_appears_during_the_scan_is_no_stranger(archive, trainer, monkeypatch):
    def save_first(*arguments):
        trainer.save(20)
        return strays_in(*arguments)

    trainer.save(10)
    monkeypatch.setattr("ckptflow.scan.net.strays_in", save_first)
    archive.run(trainer.folder)

    assert archive.table("findings") == []
    assert "unknown files" not in archive.names()


@pytest.mark.parametrize(("steps", "stalled"), [((50, 60), [1]), ((10, 20), [0, 1])])
def test_a_start_that_another_went_on_from_does_not_stall(archive, tmp_path, steps, stalled):
    first = Trainer(tmp_path / "exp/version_0", clock=time.time() - 3600).save(10, 20, 30, 40)
    Trainer(tmp_path / "exp/version_1", clock=first.clock, seed=1).save(*steps)
    archive("archive", "exp")

    workspace = Workspace(load_settings(), clock=lambda: time.time() + 3600)
    findings = monitor(workspace, validate=validate).findings

    assert [run for run, _ in findings] == [f"exp/version_{number}" for number in stalled]
