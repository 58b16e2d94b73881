"""RUN@STEP, scores that come after the save, and names that move."""

import json
import math
import shutil
import time

import pytest

import ckptflow as api
from ckptflow.archive.labels import SCORES, add_scores, read_scores
from ckptflow.archive.ledger import Ledger
from ckptflow.model.labels import Score
from tests.shortcuts import s3_is_slow
from tests.support import Trainer, contents, names

slow = pytest.mark.slow
BEST = ("--keep-best", 1, "--metric", "mmlu", "--min-keep", 1)


@pytest.fixture
def exp(folder_archive, tmp_path):
    """Five saves that are only in the archive."""
    trainer = Trainer(tmp_path / "exp").save(10, 20, 30, 40, 50)
    folder_archive("archive", trainer.folder)
    trainer.remove(10, 20, 30, 40)
    folder_archive("archive", trainer.folder)
    return folder_archive


def scores(archive, metric="mmlu"):
    return {row["step"]: row["value"] for row in archive.table("metrics", metric=metric)}


def fetched(archive, save, *flags):
    shutil.rmtree("copy", ignore_errors=True)
    return archive("restore", save, "--copy", "--to", "copy", *flags).path.name


def test_every_command_takes_a_save_after_an_at_sign(exp):
    for which, step in {"20": 20, "latest": 50, "checkpoint-30": 30, "0.01k": 10}.items():
        assert [fetched(exp, f"exp@{which}")] == names(step)
    assert api.restore("exp@40", "py", copy=True, archive=exp.location).name == "checkpoint-40"

    assert exp("reject", "exp@latest", "--json").json["latest"] == "checkpoint-40"
    assert exp("accept", "exp@50", "--json").json["latest"] == "checkpoint-50"
    assert exp("rollback", "exp@30", "--json").json["latest"] == "checkpoint-30"
    exp("pin", "exp@latest")
    assert exp.names(pinned=True) == names(30)
    exp("unpin", "exp@30")
    assert exp.names(pinned=True) == []


@slow
def test_a_run_may_have_an_at_sign_in_its_name(exp, tmp_path):
    for name, step in {"exp@20": 7, "team@lab/a": 8}.items():
        exp("archive", Trainer(tmp_path / f"at{step}").save(1, step).folder, "--name", name)

    assert fetched(exp, "exp@20") == "checkpoint-7"
    assert fetched(exp, "exp@20@1") == "checkpoint-1"
    assert fetched(exp, "exp", "--step", 20) == "checkpoint-20"
    assert fetched(exp, "team@lab") == fetched(exp, "team@lab/a@latest") == "checkpoint-8"
    assert fetched(exp, f"{tmp_path}/exp@30") == "checkpoint-30"


@slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["pin", "exp@"], "names no save"),
        (["pin", "exp@25"], "no step 25"),
        (["pin", "exp@prod"], "no save named 'prod'"),
        (["pin", "epx@20"], "no run 'epx'"),
        (["pin", "exp@20", "--step", 30], "names the save already"),
        (["pin", "exp@latest", "--attempt", 1], "--attempt needs --step"),
        *((["pin", "exp@20", "--as", n], "cannot name") for n in ("7", "5k", "Latest", "a@b", "")),
        (["reject", "exp@20", "--from-step", 10], "Say which saves"),
        (["score", "exp", "mmlu=1"], "Say which save"),
        (["score", "exp@20"], "at least one score"),
        (["score", "exp@20", "mmlu"], "NAME=VALUE"),
        (["score", "exp@20", "mmlu=61%"], "not a number"),
        (["score", "exp@20", "mmlu=1,234"], "not a number"),
        (["score", "exp@20", "a=1", "a=2"], "given twice"),
        (["score", "exp@25", "mmlu=1"], "no step 25"),
    ],
)
def test_what_is_unclear_is_refused(exp, words, cause):
    before = contents(exp.location, "runs")

    assert cause in exp(*words, status=2).err
    assert contents(exp.location, "runs") == before


@s3_is_slow
def test_scores_copy_no_data_count_as_metrics_and_survive_a_rebuild(archive, trainer):
    archive("archive", trainer.save(10, 20, 30).folder)
    shutil.rmtree(run := trainer.folder)
    data = archive.keys("/_data/")

    archive("score", run.name, "--step", 10, "mmlu=0.5", "eval_loss=0,25")
    archive("score", f"{run.name}@20", "mmlu=0.9")
    api.score(f"{run.name}@20", mmlu=0.61, archive=archive.location)
    api.score(run.name, {"mmlu": math.nan}, step=30, archive=archive.location)
    archive.store.delete(archive.store.list("catalog/"))
    archive("rebuild")

    assert archive.keys("/_data/") == data
    assert repr(scores(archive)) == repr({10: 0.5, 20: 0.61, 30: math.nan})
    assert scores(archive, "eval_loss") == {10: 0.25, 20: 1, 30: 1}
    assert fetched(archive, run.name, "--best", "mmlu") == "checkpoint-20"
    assert archive.open_findings() == []


def test_a_save_stays_until_it_has_its_score_or_for_seven_days(exp, monkeypatch):
    exp("score", "exp@10", "mmlu=0.7")
    exp("score", "exp@20", "mmlu=0.6")

    assert "awaits its mmlu until" in exp("expire", "exp", *BEST, "--apply").out
    assert exp.stored_names() == names(10, 30, 40, 50)
    exp("score", "exp@30", "mmlu=0.8")
    exp("expire", "exp", *BEST, "--apply")
    assert exp.stored_names() == names(30, 40, 50)

    later = time.time() + 7.01 * 86400
    monkeypatch.setattr("ckptflow.runs.workspace.Workspace.now", lambda _: later)
    exp("expire", "exp", *BEST, "--apply")
    assert exp.stored_names() == names(30, 50)


@slow
def test_a_pass_ends_the_wait_though_nothing_else_has_changed(exp, tmp_path, monkeypatch):
    (tmp_path / "ckptflow.toml").write_text('[expire]\nkeep_best=1\nmetric="mmlu"\nmin_keep=1')
    exp("score", "exp@10", "mmlu=0.7")
    exp("finish", "exp")
    exp.run("exp")
    assert len(exp.stored_names()) == 5

    later = time.time() + 7.01 * 86400
    monkeypatch.setattr("ckptflow.runs.workspace.Workspace.now", lambda _: later)
    exp.run("exp")

    assert exp.stored_names() == names(10, 50)


@slow
def test_a_step_that_is_saved_again_does_not_get_the_old_score(exp, tmp_path):
    exp("score", "exp@50", "wins=3", "--mode", "max")
    Trainer(tmp_path / "exp", seed=1, clock=1_800_000).save(50, after=1_750_000_000)
    exp.run("exp")
    assert len(exp.table("metrics", metric="wins")) == 1

    exp("score", "exp@50", "wins=1")

    rows = exp.table("metrics", metric="wins")
    assert [(row["value"], row["mode"]) for row in rows] == [(3, "max"), (1, "max")]
    assert "has 3" in exp("restore", "exp", "--best", "wins", "--copy", "--to", "c").err


def test_scores_that_are_written_at_once_are_both_kept_and_a_load_reads_one_record(folder_archive):
    first, second = (Ledger(folder_archive.store, "exp") for _ in range(2))
    add_scores(first, {"a": [Score("m", 1)]})
    add_scores(second, {"b": [Score("m", 2)]})
    ledger = Ledger(folder_archive.store, "exp")
    for number in range(5):
        add_scores(ledger, {"c": [Score("m", number)]})

    *older, _ = ledger.names(SCORES)
    for name in older:
        ledger.store.put(ledger.key(SCORES, name), b"never read")

    assert len(older) == 2
    assert {key: own[0].value for key, own in read_scores(ledger).items()} == {
        "a": 1,
        "b": 2,
        "c": 4,
    }


@slow
def test_nothing_expires_while_the_scores_cannot_be_read(exp):
    for step in (10, 20, 30, 40):
        exp("score", f"exp@{step}", f"mmlu={1 / step}")
    exp.store.put(max(exp.keys("/scores/")), b"{")

    assert "Mend that file" in exp("expire", "exp", *BEST, "--apply", status=3).err
    assert len(exp.keys("/manifests/")) == 5


def test_a_name_moves_with_its_pin_and_the_catalog_has_its_history(exp):
    exp("pin", "exp@20")
    for step in (10, 20, 30, 30):
        said = exp("pin", f"exp@{step}", "--as", "prod").out
    exp("pin", "exp@prod", "--as", "paper")
    exp("unpin", "exp@paper")
    shutil.rmtree(f"{exp.location}/catalog")
    exp("rebuild")

    assert "exp@prod is checkpoint-30" in said
    assert fetched(exp, "exp@prod") == "checkpoint-30"
    rows = json.loads(exp("query", "FROM names ORDER BY named_at", "--format", "json").out)
    history = [(row["name"], row["step"], row["removed_at"] is None) for row in rows]
    assert history == [
        *[("prod", 10, False), ("prod", 20, False), ("prod", 30, True), ("paper", 30, False)]
    ]
    assert "named prod" in exp("expire", "exp", "--keep-last", 1, "--min-keep", 1, "--apply").out
    assert exp.stored_names() == names(20, 30, 50)


@slow
def test_names_and_scores_follow_a_rename(exp):
    exp("pin", "exp@10", "--as", "prod")
    exp("score", "exp@prod", "mmlu=0.5")

    exp("rename", "exp", "new")

    assert [(row["run"], row["step"]) for row in exp.table("names")] == [("new", 10)]
    assert scores(exp) == {10: 0.5}
    assert "renamed to new" in exp("pin", "exp@prod", status=2).err
    assert "names no save now" in exp("unpin", "new@10").out
    exp("forget", "new", "--apply")
    assert not [key for key in exp.store.list("catalog/") if key.endswith(".parquet")]


@slow
def test_a_disk_budget_does_not_wait_for_scores(folder_archive, tmp_path):
    trainer = Trainer(tmp_path / "exp").save(10, 20, 30, 40)
    folder_archive("archive", trainer.folder)
    folder_archive("score", "exp@10", "mmlu=0.7")

    folder_archive.prune(trainer.folder, *BEST)
    assert trainer.steps == [10, 20, 30, 40]
    folder_archive.prune(trainer.folder, *BEST, "--max-size", "1KB")
    assert trainer.steps == [10, 40]
