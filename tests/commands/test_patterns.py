"""Commands take a tree's name or a pattern."""

import math

import pytest

from ckptflow.archive.layout import run_token
from ckptflow.errors import UsageError
from ckptflow.runs.opening import runs_meant
from tests.commands.test_health import Floats
from tests.support import Trainer, contents, names

KNOWN = ["a", "a/b", "ab", "s/lr[1]", "s/lr1", "s/lr2/ckpt", "s*", "t[1]/x", "t1/x"]
TIGHT = ("--keep-last", 1, "--min-keep", 1)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("a", ["a"]),
        ("a/", ["a"]),
        ("a/*", ["a/b"]),
        ("s*", ["s*"]),
        ("s/lr[1]", ["s/lr[1]"]),
        ("s/lr[12]", ["s/lr1", "s/lr2/ckpt"]),
        ("s", ["s/lr1", "s/lr2/ckpt", "s/lr[1]"]),
        ("t[1]", ["t[1]/x"]),
    ],
)
def test_a_name_counts_before_a_pattern(given, meant):
    assert runs_meant(given, KNOWN, "here") == meant


@pytest.mark.parametrize("given", ["", "/", "s/lr", "x*", "["])
def test_an_argument_that_means_no_run_is_an_error(given):
    with pytest.raises(UsageError, match="has no run"):
        runs_meant(given, KNOWN, "here")


@pytest.fixture
def sweep(folder_archive, tmp_path):
    for name, loss in (("a", 3.0), ("b", 1.0), ("c", 2.0)):
        Floats(tmp_path / "sweep" / name, seed=name).save(10, loss=loss).save(20, loss=loss + 5)
    Floats(tmp_path / "sweep/c", clock=1.8e9).save(30, scale=math.nan, loss=0.0)
    Trainer(tmp_path / "sweep2").save(10, 20, loss=0.1)
    folder_archive.run("sweep", "sweep2")
    return folder_archive


def test_a_sweep_is_one_argument(sweep, tmp_path):
    runs = ["sweep/a", "sweep/b", "sweep/c"]

    assert sorted(row["run"] for row in sweep("status", "sweep", "--json").json["runs"]) == runs
    assert "sweep2" not in sweep("status", "sweep/[ab]").out
    assert [r["run"] for r in sweep("verify", "sweep", "*/a", "--json").json["runs"]] == runs
    assert sweep("finish", "sweep/*", "--json").json["runs"] == runs
    for index, given in enumerate(["sweep", "sweep/*"]):
        best = sweep("restore", given, "--best", "eval_loss", "--copy", "--to", f"out{index}")
        assert "checkpoint-10 of sweep/b" in best.err
        assert contents(best.path) == contents(tmp_path / "sweep/b/checkpoint-10")
    assert "give --best" in sweep("restore", "sweep/*", "--to", "out", status=2).err


def test_one_bad_run_does_not_stop_the_others(sweep, tmp_path):
    for name in "ab":
        Trainer(tmp_path / "sweep" / name).remove(10)
    sweep.store.put(f"catalog/checkpoints/{run_token('sweep/a')}.parquet", b"damaged")

    expired = sweep("expire", "sweep", *TIGHT, "--apply", status=3)
    shown = sweep("status", "sweep", "--json", status=3)
    finished = sweep("finish", "sweep", "--json", status=3)

    assert "Summary of 2 runs" in expired.out
    assert (len(sweep.keys("a/_meta/manifests")), len(sweep.keys("b/_meta/manifests"))) == (2, 1)
    assert sorted(row["run"] for row in shown.json["runs"]) == ["sweep/b", "sweep/c"]
    assert finished.json["runs"] == ["sweep/b", "sweep/c"]
    assert [r["name"] for r in sweep("status", "sweep2", "--json").json["checkpoints"]] == names(
        10, 20
    )


def test_an_empty_name_is_not_the_current_folder(folder_archive, trainer):
    folder_archive("archive", trainer.save(10).folder)

    assert "has no run" in folder_archive("restore", "", "--to", "out", status=2).err


def test_a_better_save_that_cannot_be_fetched_is_named(folder_archive, tmp_path):
    for name, loss in (("a", 1.0), ("b", 2.0)):
        Trainer(tmp_path / "sweep" / name, seed=name).save(10, loss=loss).save(20, loss=3.0)
    folder_archive("archive", "sweep")
    folder_archive.store.delete(folder_archive.keys("sweep/a/_data/checkpoint-10")[:1])
    folder_archive("verify", "sweep/a", status=1)

    said = folder_archive("restore", "sweep", "--best", "eval_loss", "--copy", "--to", "out").err
    best = folder_archive("status", "sweep/a", "--json").json["run"]["best"]

    assert "checkpoint-10 of sweep/a: better, but damaged" in said
    assert "lowest eval_loss: checkpoint-10 has 2" in said
    assert best["address"].endswith(f":{tmp_path}/sweep/a/checkpoint-10")


def test_a_summary_lines_up_names_of_wide_letters(folder_archive, tmp_path):
    for name in ("訓練", "abcd"):
        Trainer(tmp_path / "wide" / name).save(10)
    folder_archive("archive", "wide")
    shown = folder_archive("expire", "wide", "--keep-last", 1).out
    assert "  wide/訓練  keep 1" in shown and "  wide/abcd  keep 1" in shown
