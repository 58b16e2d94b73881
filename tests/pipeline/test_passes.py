"""What a pass archives and catalogs, and how that grows from pass to pass."""

import json
import os
import shutil
import subprocess

import pyarrow.dataset
import pytest

from tests.shortcuts import s3_is_slow
from tests.support import DATA, PROGRAM, Trainer, ckptflow, contents, names, safetensors


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", ["tf-manager", "hf-trainer", "hf-deepspeed"])
def test_real_runs_lie_in_the_archive_byte_for_byte(archive, real_run, name):
    source = real_run(name)
    before = {path: path.stat().st_ctime_ns for path in [source, *source.rglob("*")]}

    archive.run(source)

    for expected in json.loads((DATA / f"runs/{name}.expected.json").read_text())["checkpoints"]:
        [row] = archive.table("checkpoints", name=expected["name"])
        assert row["status"] == "complete"
        assert archive.contents(row) == {f: (source / f).read_bytes() for f in expected["files"]}
        files = archive.table("files", version=row["version"])
        assert [file["path"] for file in files if file["digest"]] == expected["files"]
    assert {path: path.stat().st_ctime_ns for path in [source, *source.rglob("*")]} == before
    objects, rows = archive.keys(), archive.table("checkpoints")
    assert archive.run(source)["runs"][0]["uploaded"] == []
    assert (archive.keys(), archive.table("checkpoints")) == (objects, rows)


@s3_is_slow
def test_a_rotated_save_keeps_its_row(archive, trainer):
    archive.run(trainer.save(10, 20).folder)
    trainer.save(30).remove(10)

    assert archive.run(trainer.folder)["runs"][0]["uploaded"] == names(30)

    assert archive.stored_names() == names(10, 20, 30)
    assert archive.names(on_disk=False) == names(10)
    assert archive.names(is_latest=True) == names(30)
    assert [e["name"] for e in archive.table("events", action="archived")][-1] == "checkpoint-30"
    assert archive.open_findings() == []


def test_a_trainer_that_keeps_two_saves_is_judged_on_all(folder_archive, trainer):
    for step in range(10, 90, 10):
        trainer.save(step, after=8000 if step == 60 else 600).remove(*trainer.steps[:-2])
        folder_archive.run(trainer.folder)

    [gap] = folder_archive.table("findings")
    assert (gap["kind"], gap["step"], gap["resolved_at"]) == ("timestamp_gap", 60, None)
    assert gap["lost_seconds"] == pytest.approx(7400)


def test_a_gap_that_proves_to_be_a_new_cadence_is_resolved(folder_archive, trainer):
    folder_archive.run(trainer.save(*range(1, 9)).save(9, after=3000).folder)
    assert folder_archive.open_findings() == [("timestamp_gap", "checkpoint-9")]

    folder_archive.run(trainer.save(*range(10, 15), after=3000).folder)

    assert folder_archive.open_findings() == [("cadence_change", "checkpoint-9")]


@s3_is_slow
def test_touching_or_copying_makes_no_version_and_saving_over_does(archive, trainer, tmp_path):
    archive.run(trainer.save(10, 20).folder)
    rows = archive.table("checkpoints")
    shutil.copytree(trainer.folder, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(trainer.folder)
    (tmp_path / "copy").rename(trainer.folder)
    assert archive.run(trainer.folder)["runs"][0]["uploaded"] == []
    assert archive.table("checkpoints") == rows

    old = contents(trainer.folder, "checkpoint-20")
    for _ in range(2):
        archive.run(trainer.save(20, after=0).folder)  # the same sizes and mtimes

    first, _, third = archive.table("checkpoints", name="checkpoint-20")
    assert archive.contents(first) == old
    assert archive.contents(third) == contents(trainer.folder, "checkpoint-20")
    assert (first["on_disk"], third["on_disk"], third["is_latest"]) == (False, True, True)
    assert archive.open_findings() == [("overwritten", "checkpoint-20")]


def test_a_torn_overwrite_is_not_whole(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder)
    trainer.path(20, "model.safetensors").write_bytes(safetensors(bytes(256)))

    folder_archive.run(trainer.folder, "--settle", "0")

    assert folder_archive.names(status="broken") == names(20)
    assert folder_archive.open_findings() == [("corrupt", "checkpoint-20")]
    assert folder_archive("latest", trainer.folder).path == trainer.path(10)


def test_a_save_is_writing_then_broken_then_mended_in_one_row(folder_archive, trainer):
    state = trainer.save(10, 20).path(20, "trainer_state.json")
    data = state.read_bytes()
    state.unlink()
    seen = []
    for settle in ("10m", "0", None):
        if settle is None:
            state.write_bytes(data)
        folder_archive.run(trainer.folder, "--settle", settle or "10m")
        [row] = folder_archive.table("checkpoints", name="checkpoint-20")
        seen.append((row["status"], bool(row["archive_uri"]), folder_archive.open_findings()))

    assert seen == [
        ("writing", False, []),
        ("broken", False, [("missing_file", "checkpoint-20")]),
        ("complete", True, []),
    ]


def test_a_fresh_start_in_a_used_folder_is_a_new_attempt(folder_archive, trainer):
    folder_archive.run(trainer.save(500, 600, 700).folder)
    folder_archive.run(trainer.save(100).folder)

    assert folder_archive.names(attempt=2) == folder_archive.names(is_latest=True) == names(100)
    assert folder_archive.open_findings() == [("step_reset", "checkpoint-100")]
    assert folder_archive("latest", trainer.folder).path == trainer.path(100)


def test_two_folders_of_one_name_stay_two_runs(archive, tmp_path):
    first, second = (Trainer(tmp_path / f"{n}/output", seed=n).save(10) for n in (1, 2))

    archive.run(first.folder)
    archive.run(second.folder)
    archive.run(tmp_path / "1", tmp_path / "2")

    runs = sorted(row["run"] for row in archive.table("checkpoints"))
    assert len(runs) == 2
    assert runs[0] == "output"
    assert runs[1].startswith("output-")
    assert [(f["run"], f["kind"]) for f in archive.table("findings")] == [(runs[1], "name_taken")]


def test_the_same_path_on_another_host_continues_only_with_a_shared_save(
    folder_archive, trainer, monkeypatch
):
    folder_archive.run(trainer.save(10).folder)
    monkeypatch.setenv("CKPTFLOW_HOST", "second")
    folder_archive.run(trainer.save(20).folder)
    assert folder_archive.names(run="exp") == names(10, 20)

    monkeypatch.setenv("CKPTFLOW_HOST", "third")
    trainer.remove(10, 20)
    folder_archive.run(Trainer(trainer.folder, seed=9).save(10, 20).folder)

    assert folder_archive.names(run="exp") == names(10, 20)
    assert len(folder_archive.names(host="third")) == 2


def test_a_name_continues_a_history_and_prefixes_a_tree(folder_archive, tmp_path):
    first = Trainer(tmp_path / "a").save(10)
    folder_archive.run(first.folder, "--name", "big model")
    folder_archive.run(
        Trainer(tmp_path / "b", clock=first.clock).save(20).folder, "--name=big model"
    )
    for name in ("x", "y"):
        Trainer(tmp_path / "tree" / name).save(5)
    folder_archive.run(tmp_path / "tree", "--name", "team")

    assert folder_archive.names(run="big model") == names(10, 20)
    assert {r["run"] for r in folder_archive.table("checkpoints", step=5)} == {"team/x", "team/y"}


def test_one_checkpoint_as_the_source_leaves_the_others_rows(folder_archive, trainer):
    folder_archive.run(trainer.save(10).folder)

    folder_archive.run(trainer.save(20, 30).path(30))

    assert folder_archive.names(run="exp", on_disk=True) == names(10, 30)


def test_manifests_from_a_vanished_machine_are_cataloged(archive, trainer, tmp_path):
    archive("archive", trainer.save(10, 20).folder, "--name", "exp")
    assert archive.table("checkpoints") == []
    shutil.rmtree(trainer.folder)

    archive.run(Trainer(tmp_path / "new", clock=trainer.clock).save(30).folder, "--name", "exp")

    assert archive.stored_names() == names(10, 20, 30)
    assert archive.names(on_disk=True) == names(30)


def test_a_known_source_that_is_gone_fails_the_pass_and_changes_no_row(folder_archive, trainer):
    folder_archive.run(trainer.save(10).folder)
    rows = folder_archive.table("checkpoints")
    trainer.remove(10)

    for _ in ("empty", "absent"):
        assert "mounted" in folder_archive("run", "--direct", trainer.folder, status=3).err
        shutil.rmtree(trainer.folder, ignore_errors=True)
    assert folder_archive.table("checkpoints") == rows

    folder_archive("finish", "exp", "--gone")
    assert folder_archive.names(on_disk=False) == names(10)


def test_an_archive_inside_the_source_is_not_scanned(trainer):
    os.chdir(trainer.save(10).folder)

    for _ in range(2):
        result = ckptflow("run", "--direct", ".", "--json").json

    assert [(row["run"], row["name"]) for row in result["checkpoints"]] == [
        ("exp", "checkpoint-10")
    ]


def test_check_writes_nothing(trainer, tmp_path):
    trainer.save(10, 20).path(20, "model.safetensors").write_bytes(b"")
    before = contents(tmp_path)

    assert "truncated" in ckptflow("check", trainer.folder, "--settle", "0", status=1).out
    assert contents(tmp_path) == before
    assert not (tmp_path / "ckptflow-archive").exists()


def test_query_and_pyarrow_give_the_same_rows(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder)

    sql = "select name, step, version from checkpoints order by step"
    plain = pyarrow.dataset.dataset(f"{folder_archive.location}/catalog/checkpoints").to_table()
    expected = plain.select(["name", "step", "version"]).to_pylist()
    assert folder_archive("query", sql, "--format", "json").json == expected


def test_a_pass_with_nothing_new_writes_nothing_and_imports_little(
    folder_archive, trainer, tmp_path
):
    folder_archive.run(trainer.save(10, 20).folder)
    stamps = {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*")}

    command = [*PROGRAM, "run", "--direct", trainer.folder, "--archive", folder_archive.location]
    profiled = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = subprocess.run(
        command, env=profiled, capture_output=True, text=True, check=True
    ).stderr

    assert "ckptflow.pipeline.parse" in imports
    assert not any(name in imports for name in ("great_expectations", "prefect", "pyarrow"))
    assert {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*")} == stamps


def test_the_final_model_and_unchanged_files_are_copied_in_the_store(proxy, tmp_path):
    from tests.support import Archive

    archive, trainer = Archive(proxy.location), Trainer(tmp_path / "exp", size=3 << 20).save(10)
    shutil.copy(trainer.path(10, "model.safetensors"), trainer.folder)
    archive.run(trainer.folder)
    trainer.path(10, "notes.txt").write_text("good one")
    archive.run(trainer.folder)

    assert len(archive.keys("model.safetensors")) == 3
    assert len([put for put in proxy.seen("PUT", "model.safetensors") if put.size]) == 1
    archive("verify", "--deep")


def test_the_newest_resumable_save_is_sent_first(folder_archive, trainer):
    trainer.save(10, 20, 30).save(40, resumable=False)

    result = folder_archive.run(trainer.folder, "--jobs", "1")

    assert result["runs"][0]["uploaded"] == names(30, 10, 20, 40)


def test_one_checkpoint_is_not_judged_on_its_siblings(folder_archive, trainer):
    trainer.save(10, 20).path(20, "model.safetensors").write_bytes(b"")
    folder_archive.run(trainer.folder, "--settle", 0)

    assert folder_archive("check", trainer.path(10), "--json").json["findings"] == []
    folder_archive("archive", trainer.path(10))


def test_a_log_in_a_root_that_is_a_checkpoint_makes_no_version(folder_archive, trainer, tmp_path):
    trainer.save(10).path(10).rename(tmp_path / "out")
    for text in ("one", "one two"):
        (tmp_path / "out/train.log").write_text(text)
        folder_archive.run("out")

    assert folder_archive.stored_names() == ["."]


def test_a_bundle_saved_over_gets_its_own_time_once_that_is_recorded(folder_archive, real_run):
    folder_archive.run(source := real_run("tf-manager"))
    for file in source.glob("ckpt-1100.*"):
        shutil.copyfile(file, source / file.name.replace("1100", "1200"))
    folder_archive.run(source)
    state = source / "checkpoint"
    state.write_text(state.read_text().replace("1798172866.2244275", "1798172999.5"))

    folder_archive.run(source)

    [row] = folder_archive.table("checkpoints", name="ckpt-1200", on_disk=True)
    assert row["saved_at"].timestamp() == 1798172999.5


def test_a_new_save_under_both_policies_costs_one_scan_and_one_for_deleting(
    folder_archive, trainer, tmp_path, monkeypatch
):
    from ckptflow.runs import search

    policies = "prune = { keep_last = 2 }\nexpire = { keep_last = 3 }"
    (tmp_path / "ckptflow.toml").write_text(f"allow_same_disk = true\n{policies}")
    folder_archive.run(trainer.save(10, 20, 30).folder)
    scans, discover = [], search.discover
    monkeypatch.setattr(search, "discover", lambda *call: scans.append(call) or discover(*call))

    [run] = folder_archive.run(trainer.save(40).folder)["runs"]

    assert (run["uploaded"], run["pruned"], run["expired"]) == (names(40), names(20), names(10))
    assert len(scans) == 2
