"""What `status`, the page and the summaries say is what happened."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ckptflow.text import human_size
from tests.catalog.catalogs import HOSTILE, finding, saves, write_hostile_runs, write_run
from tests.hosts.support import Cluster
from tests.shortcuts import s3_is_slow
from tests.support import Archive, Trainer, backdate, ckptflow, contents


def the_run(archive, *flags):
    return archive("status", "exp", "--json", *flags).json["run"]


@s3_is_slow
def test_saves_that_no_pass_has_cataloged_count(archive, trainer):
    archive("archive", trainer.save(10).folder)
    assert the_run(archive)["latest_step"] == 10  # with no catalog at all
    archive.run(trainer.save(20).folder)
    before = the_run(archive)
    archive("archive", trainer.save(30, 40, 50).folder)
    stored = archive.store.list("catalog/")

    run = the_run(archive)

    assert (before["uncataloged"], run["uncataloged"], run["latest_step"]) == (0, 3, 50)
    assert run["last_seen_at"] > before["last_seen_at"]
    assert re.search(r"exp +ok +50 .*3 not cataloged yet", archive("status").out)
    assert archive.store.list("catalog/") == stored
    if "://" not in archive.location:
        page = archive("report").path.read_text()
        assert "step 50" in page and "3 archived saves" in page


def test_a_folder_that_vanished_is_a_finding_until_it_is_back(folder_archive, tmp_path):
    archive, tree = folder_archive, tmp_path / "t"
    for name in "ab":
        Trainer(tree / name, seed=name).save(10, 20)
    archive.run(tree)
    (tree / "a").rename(tmp_path / "away")
    assert archive("status", "--fail-on", "warning", status=1)  # before any pass has noticed

    assert "source_absent" in archive("run", "--direct", tree).out
    assert archive.open_findings() == [("source_absent", str(tree / "a"))]
    shown = archive("status", "t/a").out
    assert shown.startswith("t/a: 1 warning") and "disk + archive" not in shown
    stamps = {path: path.stat().st_mtime_ns for path in Path(archive.location).rglob("*.json")}
    archive.run(tree)
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}

    archive("ack", "t/a")
    shown = archive("status", "t/a").out
    assert shown.startswith("t/a: ok") and "disk + archive" not in shown

    (tmp_path / "away").rename(tree / "a")
    archive.run(tree)
    assert "disk + archive" in archive("status", "t/a").out
    (tree / "b").rename(tree / "moved")
    archive.run(tree)
    assert archive.open_findings() == []


def test_a_failed_upload_is_a_finding_with_its_error_until_it_succeeds(folder_archive, trainer):
    archive, obstacle = folder_archive, Path(folder_archive.location, "runs/exp/_data")
    obstacle.parent.mkdir(parents=True)
    obstacle.write_text("a file where a folder should be")
    (error, *_) = archive.run(trainer.save(10).folder, status=3)["errors"]

    (row,) = archive.table("findings", kind="upload_failed", resolved_at=None)
    assert row["severity"] == "error" and error.rstrip(".") in row["message"]
    assert error.rstrip(".")[:100] in archive("status", "--fail-on", "error", status=1).out

    obstacle.unlink()
    archive("archive", trainer.folder)
    assert the_run(archive)["state"] == "ok"
    archive.run(trainer.folder)
    assert archive.open_findings() == []
    assert archive.store.list("catalog/_passes/failed/") == {}


@pytest.mark.slow
def test_a_store_that_takes_no_write_cannot_hide_the_failure(proxy, trainer):
    archive = Archive(proxy.location)
    archive.run(trainer.save(10).folder)
    proxy.inject("read_only", times=None)
    archive("archive", trainer.save(20).folder, status=3)
    proxy.heal()

    (why,) = the_run(archive)["why"]
    assert "checkpoint-20 could not be archived" in why
    archive("archive", trainer.folder)
    assert the_run(archive)["why"] == []


@pytest.mark.slow
def test_a_catalog_elsewhere_hears_of_an_archive_that_is_out_of_order(folder_archive, trainer):
    archive, catalog = folder_archive, ("--catalog", "elsewhere")
    archive.run(trainer.save(10).folder, *catalog)
    Path(archive.location, "ckptflow.json").write_text("junk")
    archive.run(trainer.save(20).folder, *catalog, status=3)

    found = archive("status", *catalog)
    assert "checkpoint-20 could not be archived" in found.out and "checkpoint-10" not in found.out
    assert "Going by the catalog alone" in found.err


def test_an_outage_is_told_afterwards_only_if_a_save_was_waiting(folder_archive, trainer):
    archive, marker = folder_archive, Path(folder_archive.location, "ckptflow.json")
    archive.run(trainer.save(10).folder)
    backdate(trainer.path(10), trainer.clock + 5)  # its files no longer give its version's id
    archive.run(trainer.folder)
    sound = marker.read_text()
    for steps, state in (((), "ok"), ((20,), "1 error")):
        marker.write_text("junk")
        archive("archive", trainer.save(*steps).folder, status=3)
        marker.write_text(sound)
        assert the_run(archive)["state"] == state


def test_counts_and_sizes_are_of_what_happened(folder_archive, trainer, tmp_path):
    archive = folder_archive
    archive.run(trainer.save(10, 20, 30, 40).folder)
    trainer.remove(10, 40)
    archive.run(trainer.folder)
    archive("expire", "exp", "--keep-last", 1, "--apply")
    assert archive("run", "--direct", trainer.folder).out.startswith("exp: 3 complete, 1 expired;")

    checked = archive("check", trainer.folder).out
    assert f"latest {archive('latest', trainer.folder).path.name}\n" in checked
    assert "To fetch checkpoint-40: ckptflow resume" in checked
    for step in (20, 30):
        trainer.path(step, "model.safetensors").write_bytes(b"cut")
    archive("latest", trainer.folder, status=3)
    assert archive("check", trainer.folder, "--json", status=None).json["runs"][0]["latest"] is None

    said = archive("restore", "exp", "--weights-only", "--to", "weights").err
    assert f"({human_size(sum(map(len, contents(tmp_path / 'weights').values())))})" in said


def test_the_overview_says_why_and_puts_the_costliest_first(folder):
    for run, lost in (("a", 600), ("b", 7200)):
        versions = saves(range(4), [600, 600, 600 + lost])
        gap = finding(versions[3], "timestamp_gap", lost)
        write_run(folder, run, versions, [finding(versions[1], "size_change"), gap])
    for run, size in (("c", 10), ("d", 5000)):
        write_run(folder, run, saves([1], size=size, archive_uri=None))
    lines = ckptflow("status").out.splitlines()[1:]
    assert [line[0] for line in lines] == list("dcba")
    assert lines[0].endswith("no sound copy in the archive (1 save, 5.0 kB)")
    assert lines[2].endswith("the run paused (2.0 h lost); the size changed")
    levels = ("info", "warning", "error", "never")
    assert [ckptflow("status", "--fail-on", f, status=None).status for f in levels] == [1, 1, 0, 0]


def test_lists_and_plans_always_have_the_best_the_pinned_and_the_last_good(
    folder_archive, trainer, monkeypatch
):
    from ckptflow.cli.output import status

    archive = folder_archive
    trainer.save(10, loss=0.5).save(20, 30).save(40, loss=0.1).save(50, 60, loss=float("nan"))
    archive.run(trainer.folder)
    archive("pin", "exp", "--step", 20)
    archive("reject", "exp", "--step", 40)
    monkeypatch.setattr(status, "_limit", lambda everything: 1)

    listed = re.findall(r"^checkpoint-(\d+) .*archive *(.*)$", archive("status", "exp").out, re.M)
    assert listed == [("10", "best"), ("20", "pinned"), ("30", "last good"), ("60", "latest")]
    best = the_run(archive)["best"]
    assert (best["metric"], best["value"], best["whereabouts"]) == (
        "eval_loss",
        0.5,
        "disk + archive",
    )
    plan = archive("prune", trainer.folder, "--keep-last", 1).out
    facts = rf"checkpoint-10 .* version {best['version'][:8]} +attempt 1 .* eval_loss 0.5 +\[best\]"
    assert re.search(facts, plan) and re.search(r"checkpoint-40 .* bad +eval_loss 0.1", plan)

    Path("ckptflow.toml").write_text('[expire]\nkeep_best = 1\nmetric = "eval_loss"\nmode = "max"')
    assert the_run(archive)["best"]["name"] == "checkpoint-30"


def test_the_metrics_pass_promtool(folder):
    if not shutil.which("promtool"):
        pytest.skip("no promtool on the PATH")
    write_hostile_runs(folder)
    write_run(folder, "plain", saves([1, 2], save={"metrics": (("loss", 0.25),)}, archive_uri=None))
    text = ckptflow("status", "--format", "prometheus").out

    subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    values = {each.name: each.value for each in samples if each.labels.get("run") == "plain"}
    assert values["ckptflow_run_unsafe_bytes"] == 2000
    assert (values["ckptflow_run_level"], values["ckptflow_run_best_value"]) == (2, 0.25)
    assert len({each.labels.get("run") for each in samples} - {None}) == len(HOSTILE) + 1


def test_a_plan_fits_the_terminal_and_says_how_to_archive(folder_archive, trainer, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    prune = ("prune", trainer.save(10, 20, 30).folder, "--keep-last", 1, "--allow-same-disk")

    *plan, advised = folder_archive(*prune).out.splitlines()
    ckptflow(*shlex.split(advised)[1:])

    assert max(map(len, plan)) <= 80
    assert folder_archive(*prune).out.endswith(" --apply\n")


@pytest.mark.parametrize("fault", ["ckptflow.json", "runs/exp/_data"])
def test_a_host_whose_part_cannot_be_sent_is_not_ok(folder_archive, fault):
    archive, cluster = folder_archive, Cluster(folder_archive).save(10)
    cluster.on_all("archive")
    path, aside = Path(archive.location, fault), Path("aside")

    def fail():
        path.rename(aside)
        path.write_text("junk")
        cluster(1, "archive", status=3)
        path.unlink()
        aside.rename(path)

    if fault == "ckptflow.json":
        fail()
        assert the_run(archive)["why"] == []  # nothing was waiting
    cluster.save(20)
    fail()
    cluster(0, "archive")
    shown = archive("status", "exp", "--fail-on", "error", status=1).out
    assert "step_20 could not be archived" in shown and "(node 1 of 2)" in shown

    cluster(1, "archive")
    assert (the_run(archive)["state"], cluster.steps()) == ("ok", [10, 20])
