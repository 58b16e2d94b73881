import math

from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.versions import Place, Presence, Version
from ckptflow.rules.retention import plan
from ckptflow.settings import Policy
from tests.lineage.builders import history_of


def row(step, *, at=None, loss=None, status="complete", on_disk=True, pinned=False, **facts):
    facts = {"name": f"ckpt-{step}", "series": "ckpt", "resumable": True} | facts
    metrics = () if loss is None else (("loss", loss), ("val_acc", loss))
    return Version(
        f"{facts['name']}-{at}",
        Checkpoint(format="torch", step=step, metrics=metrics, **facts),
        status,
        (Presence(Place("host", "/run"), on_disk),),
        saved_at=3600.0 * (at or step or 99),
        time_source="mtime",
        pinned=pinned,
        archive_uri="stored" if status == "complete" else None,
    )


def kept(rows, scope="disk", *, pointers=(), linked=(), **rules):
    history = history_of(rows, pointers=pointers, linked=linked)
    decisions = plan(history, Policy(**rules), scope, now=1e9)
    assert all(decision.reason for decision in decisions)
    return [each.version.step for each in decisions if each.keep]


def rows(*steps, **facts):
    return [row(step, **facts) for step in steps or range(1, 9)]


def test_no_rule_deletes_nothing():
    assert kept(rows()) == list(range(1, 9))


def test_rules_are_a_union():
    assert kept(rows(), keep_last=3, keep_every=4) == [4, 6, 7, 8]


def test_ages_count_from_the_newest_save():
    assert kept(rows(), keep_within=3 * 3600) == [5, 6, 7, 8]


def test_a_trainer_that_misses_round_steps_keeps_the_first_save_past_each():
    assert kept(rows(93, 191, 288, 402, 497, 611, 650, 688), keep_every=200) == [
        288,
        402,
        611,
        650,
        688,
    ]


def test_the_newest_two_complete_and_resumable_always_stay():
    saves = [*rows(1, 2, 3), *rows(4, 5, 6, resumable=False), row(7, status="broken")]

    assert kept(saves, keep_last=1) == [2, 3, 5, 6, 7]
    assert kept(saves, keep_last=1, min_keep=1) == [3, 6, 7]


def test_a_save_that_gained_a_file_counts_once():
    saves = rows(1, 2, 3, 3, on_disk=False)
    saves[-1] = saves[-1]._replace(id="with notes")

    assert kept(saves, "archive", keep_last=2) == [2, 3]


def test_nan_ranks_worst_either_way():
    saves = [row(1, loss=math.nan), row(2, loss=5.0), row(3, loss=1.0), row(4)]

    assert kept(saves, keep_best=1, metric="loss", min_keep=1) == [3, 4]
    assert kept(saves, keep_best=1, metric="loss", mode="max", min_keep=1) == [2, 4]
    assert kept(saves, keep_best=1, metric="val_acc", min_keep=1) == [2, 4]


def test_without_its_metric_a_policy_keeps_all():
    assert kept(rows(1, 2, 3, 4, loss=1.0), keep_best=1, metric="los", keep_last=1) == [1, 2, 3, 4]


def test_what_is_named_pinned_final_or_not_archived_stays():
    saves = [*rows(1, 2, 3, 4, 5), row(6, pinned=True), row(7), row(8, best="ckpt-4")]
    saves[4] = saves[4]._replace(archive_uri=None)
    saves.append(row(None, name=".", series="."))

    assert kept(saves, keep_last=1, min_keep=1, pointers=("ckpt-2",), linked=("ckpt-3",)) == [
        *(None, 2, 3, 4, 5, 6, 8)
    ]


def test_the_archive_keeps_each_attempts_end_and_what_is_on_disk():
    first = rows(5, 6, 7, on_disk=False)
    second = [row(step, at=10 + step, on_disk=step == 2) for step in (1, 2, 3, 4)]

    assert kept(first + second, "archive", keep_last=1, min_keep=1) == [7, 2, 4]


def test_a_rank_that_runs_ahead_does_not_cost_the_last_whole_steps():
    saves = [
        row(step, name=f"r{rank}/ckpt-{step}", series=f"r{rank}", rank=rank, family="ckpt")
        for rank, last in ((0, 6), (1, 3))
        for step in range(1, last + 1)
    ]

    assert kept(saves, keep_last=1) == [2, 3, 5, 6, 2, 3]
