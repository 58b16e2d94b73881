"""All screens advise the same, and following the advice mends the run."""

import math
import shutil

import pytest

from ckptflow.runs.workspace import Workspace
from tests.cli.test_advice import (
    NAME,
    announce,
    commands_in,
    in_the_artifact,
    on_the_page,
    site,
    words_of,
)
from tests.commands.test_health import Floats
from tests.shortcuts import sample
from tests.support import backdate, ckptflow, run_direct

__all__ = ["site"]
# How steps 400, 500 and 600 are saved, and what that raises.
TROUBLES = {
    "nonfinite_metric": {"loss": math.nan},
    "bad_values": {"scale": math.nan},
    "suspect_values": {"scale": 0.5},
    "loss_spike": {"loss": 9.0},
}


def advice_of(site):
    advice = site.status("--json").json["advice"]
    return {each["kind"]: [action["command"] for action in each["commands"]] for each in advice}


@pytest.fixture
def trainer(site):
    site.trainer = Floats(site.trainer.folder)
    return site.trainer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "passes"),
    [("nonfinite_metric", [(400, 500, 600)]), *((k, [(400,), (500,), (600,)]) for k in TROUBLES)],
)
def test_every_screen_gives_the_same_commands(site, trainer, kind, passes):
    workspace, sources, alerts = Workspace(site.settings), [str(trainer.folder)], []
    trainer.save(100, 200, 300)
    run_direct(workspace, sources)
    announce(workspace, NAME, alerts)
    for steps in passes:
        trainer.save(*steps, **TROUBLES[kind])
        fresh = run_direct(workspace, sources)
        announce(workspace, NAME, alerts)
    idle = run_direct(workspace, sources)
    of_one_save = run_direct(workspace, [str(trainer.path(600))])

    ((found, advised),) = advice_of(site).items()
    assert (found, advised[0]) == (kind, site.settings.commands.line("reject", NAME, from_step=400))
    assert commands_in(site.status().out)[1:] == advised
    assert set(advised) <= on_the_page(site) and idle.runs[0].skipped
    assert [in_the_artifact(each) for each in (fresh, idle, of_one_save)] == [advised] * 3
    assert alerts and all(alert.payload["commands"] == advised for alert in alerts)


@pytest.mark.slow
def test_a_newer_copy_of_the_last_save_does_not_move_the_step(site, trainer):
    trainer.save(100, 200, 300).save(400, 500, 600, loss=math.nan)
    backdate(shutil.copytree(trainer.path(600), trainer.folder / "last"), trainer.clock + 5)
    result = run_direct(Workspace(site.settings), [str(trainer.folder)])

    advised = advice_of(site)["nonfinite_metric"]
    assert "--from-step 400" in advised[0] and advised == in_the_artifact(result)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nonfinite_metric", "bad_values"])
def test_no_advice_gives_up_good_saves(site, trainer, kind):
    trainer.save(100, 200).save(300, **TROUBLES[kind]).save(400, 500)
    site.look(status=None)

    lines = words_of(*advice_of(site)[kind])
    assert "reject" not in [line[0] for line in lines]
    ckptflow(*next(line for line in lines if line[0] == "ack"))
    run = site.status("--json").json["run"]
    assert (run["state"], run["latest_step"], run["useful_share"]) == ("ok", 500, 1)


@pytest.mark.parametrize("starts", sample(["inferred", "recorded"], "inferred"))
def test_bad_saves_are_no_useful_time_and_the_advice_ends_the_error(
    site, trainer, starts, monkeypatch
):
    monkeypatch.setenv("CKPTFLOW_TIMERS__WRITER", "0.1s")
    if starts == "recorded":
        for folder in site.stores[1::2]:
            folder.mkdir(parents=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Workspace, "now", lambda _: trainer.clock)
            site("resume", trainer.folder, f"--name={NAME}")
    trainer.save(10, 20).save(30, 40, 50, scale=math.nan)
    site.look(status=None)

    def figures():
        run = site.status("--json").json["run"]
        return run["state"], run["discarded_steps"], round(run["useful_share"], 2)

    useful = 20 / 50 if starts == "recorded" else 10 / 40  # else it begins at its first save
    assert figures() == ("1 error", 30, useful)
    reject, resume, accept = words_of(*advice_of(site)["bad_values"])
    ckptflow(*reject)
    assert figures() == ("ok", 30, useful)
    assert ckptflow(*resume).path.name == "checkpoint-20"
    site.look()
    assert figures() == ("ok", 30, useful)
    ckptflow(*accept)
    assert figures() == ("ok", 0, 1)
