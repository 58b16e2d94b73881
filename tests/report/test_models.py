"""What the page and `status` say of a run's layers, scores, names and forks."""

import html
import math
import re
import shutil

import pytest

from ckptflow import catalog
from ckptflow.report import page
from tests.catalog.catalogs import saves
from tests.commands.test_layers import grown, model
from tests.lineage.builders import history_of
from tests.report.team import figures, with_norm, write_runs
from tests.support import Trainer, backdate

__all__ = ["grown"]
slow = pytest.mark.slow


def text_of(path):
    return html.unescape(re.sub("<.*?>", "", path.read_text()))


def test_the_page_names_the_layer_that_diff_names_from_the_catalog_alone(
    folder_archive, grown, tmp_path
):
    grown.save_as(60, {name: each * math.nan for name, each in model(60).items()})
    folder_archive.run(grown.folder)
    shutil.move(f"{folder_archive.location}/catalog", alone := tmp_path / "alone")
    shutil.rmtree(folder_archive.location)
    shutil.rmtree(grown.folder)

    text = text_of(folder_archive("report", "--catalog", alone).path)
    found = folder_archive("diff", "exp@10", "exp@50", "--catalog", alone, "--json").json

    first = found["tensors"][0]
    assert f"{first['layer']} moved most from checkpoint-10 to checkpoint-50" in text
    assert (
        f"{first['tensor']} went from {first['a']['norm']:.4g} to {first['b']['norm']:.4g}" in text
    )
    assert "NaN or infinite values appear at checkpoint-60" in text
    assert "ckptflow diff exp@10 exp@50 " in text


@slow
def test_the_picture_stays_small_and_a_small_tensor_can_move_most(tmp_path):
    def norms(step):
        found = {f"h.{n}.weight": 100.0 + step * n / 1e6 for n in range(400)}
        return found | {"h.123.weight": 1000.0, "h.123.bias": 1 + (step >= 777) * 3.0}

    history = history_of([with_norm(version) for version in saves(range(1, 1001))])
    tensors = [(version, figures(norms(version.step))) for version in history.versions]
    location = write_runs(tmp_path / "catalog", {"deep": (history, tensors)})

    path = page.write_report(catalog.open(location), tmp_path / "deep.html")

    assert "h.123 moved most from ckpt-1 to ckpt-1000" in text_of(path)
    assert "101 of 1,000 saves; 400 layers" in text_of(path)
    assert len(re.search('class="layers".*?</figure>', path.read_text(), re.DOTALL)[0]) < 10_000


@slow
def test_status_needs_no_tensors_and_the_page_does_without_damaged_ones(folder_archive, grown):
    folder_archive("archive", grown.folder)
    assert "model.layers.2 moved most" in text_of(folder_archive("report").path)  # before any pass
    folder_archive.run(grown.folder)
    folder_archive.store.put(min(folder_archive.store.list("catalog/tensors/")), b"junk")

    assert folder_archive("status").err == folder_archive("status", "exp").err == ""
    assert "The page shows no layers" in folder_archive("report").err


@slow
def test_both_commands_take_runs_trees_and_patterns(folder_archive):
    for name in ("sweep/a", "sweep/b", "lora-1", "lora-2", "base"):
        folder_archive.run(Trainer(name).save(10, 20).folder, "--name", name)

    def drawn(*given):
        source = folder_archive("report", *given).path.read_text()
        return sorted(re.findall("<h2><bdi>(.*?)</bdi>", source))

    given = "sweep/", "lora-?", "sweep/a"
    listed = sorted(run["run"] for run in folder_archive("status", *given, "--json").json["runs"])
    assert drawn(*given) == listed == ["lora-1", "lora-2", "sweep/a", "sweep/b"]
    for verb in ("report", "status"):
        assert "no run 'lora'" in folder_archive(verb, "base", "lora", status=2).err
    folder_archive.store.put(min(folder_archive.store.list("catalog/checkpoints/")), b"junk")
    assert drawn("sweep") == ["sweep/a", "sweep/b"]


@slow
@pytest.mark.parametrize("is_launched", [False, True])
def test_a_fork_its_parent_and_their_names(folder_archive, is_launched):
    archive, base = folder_archive, Trainer("base").save(100, loss=0.5).save(200)
    archive.run("base")
    for step in (100, 200):
        archive("pin", f"base@{step}", "--as", "prod")
        archive("score", "base", "--step", step, f"mmlu={step / 1000}", f"judge={step}")
    archive("restore", "base@200", "--copy", "--to", "lora")
    if is_launched:
        backdate(base.folder.with_name("lora") / "checkpoint-200", base.clock)
        archive("resume", "lora")
    Trainer("lora", seed=1, clock=base.clock).save(1, 2, 3)
    archive.run("lora")
    if is_launched:  # it was given the copy to resume from
        assert ("resume_ignored", "checkpoint-1") in archive.open_findings()
        archive("accept", "lora@1")

    fork, parent = (archive("status", name, "--json").json["run"] for name in ("lora", "base"))
    assert (fork["parent_run"], fork["discarded_steps"], fork["redone_hours"]) == ("base", 0, 0)
    assert parent["forks"] == [{"fork": "lora", "checkpoint": "checkpoint-200", "step": 200}]
    for shown in (archive("status", "lora").out, text_of(archive("report", "lora").path)):
        assert re.search(r"Forked from\s*checkpoint-200 of base", shown)
        assert "thrown away" not in shown and "the parent's" in shown
    for shown in (archive("status", "base").out, text := text_of(archive("report", "base").path)):
        assert "lora, from checkpoint-200" in shown and "@prod" in shown
        assert shown.index("prod is checkpoint-200") < shown.index("prod was checkpoint-100")
    assert re.findall(r"^(\w+?)([\d.]+) (\w+)checkpoint-(\d00)", text, re.MULTILINE) == [
        ("eval_loss", "0.5", "lowest", "100"),
        ("mmlu", "0.2", "highest", "200"),
        ("judge", "200", "highest", "200"),
        ("judge", "100", "lowest", "100"),
    ]
