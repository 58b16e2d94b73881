"""Public state files and listings, read where they lie."""

import csv
import json

import pytest

from ckptflow.formats.containers.tf_state import parse_state
from ckptflow.scan.lfs_listing import parse_listing
from tests.formats import builders as b
from tests.formats.support import kinds, messages, run_in, runs_in, saves_in
from tests.support import DATA


def cases(corpus, group):
    folders = sorted((corpus / group).iterdir())
    assert folders
    return [(folder, json.loads((folder / "expected.json").read_text())) for folder in folders]


def test_state_files(corpus):
    for case, expected in cases(corpus, "tf-state"):
        runs = runs_in(case)
        assert runs == runs_in(case / "checkpoint")
        if "error" in expected:
            assert (runs[0].checkpoints, kinds(runs[0])) == ([], {"bad_state_file"}), case
            assert "checkpoint: line " in messages(runs[0])
            continue
        fields = [expected[key] for key in ("latest", "paths", "timestamps", "last_preserved")]
        assert list(parse_state((case / "checkpoint").read_bytes())) == fields
        if not expected["latest"]:
            assert runs == []
            continue
        [run] = runs
        listed = [save for save in run.checkpoints if save.position is not None]
        assert [save.step for save in listed] == expected["steps"], case
        assert [save.recorded_at for save in listed if save.recorded_at] == expected["timestamps"]
        assert len({save.series for save in run.checkpoints if save.step is not None}) <= 1, case
        [latest] = [save for save in run.checkpoints if save.name == run.pointers[0].target]
        assert latest.step == expected["latest_step"], case
        assert (latest.step_kind == "epoch") == (expected["number_means"] == "epoch"), case


def test_gitattributes(corpus):
    for case, expected in cases(corpus, "gitattributes"):
        if expected.get("is_lfs_pointer"):
            assert kinds(saves_in(case)["."]) == {"lfs_pointer"}
            continue
        path = case / "gitattributes.txt"
        assert parse_listing(path.read_bytes()) == expected["literal_lfs_paths"], case
        saves = saves_in(path).values()
        assert [(save.name, save.step) for save in saves] == [
            (checkpoint["name"], checkpoint["step"]) for checkpoint in expected["checkpoints"]
        ], case
        assert all(save.listed and not save.problems for save in saves)


def test_trainer_states(corpus, tmp_path):
    for case, expected in cases(corpus, "trainer-state"):
        folder = b.trainer_checkpoint(tmp_path / case.name, expected.get("global_step", 1))
        b.write(folder, {"trainer_state.json": (case / "trainer_state.json").read_bytes()})
        [save] = saves_in(folder).values()
        if "error" in expected:
            assert kinds(save) == {"lfs_pointer"}
            continue
        assert (save.problems, save.step) == ((), expected["global_step"])
        assert (save.epoch, save.final_step) == (expected["epoch"], expected["max_steps"])
        assert dict(save.metrics).get("loss") == expected["last_loss"]
        assert save.best == ((expected["best_model_checkpoint"] or "").split("/")[-1] or None)
        assert len(save.notes) == bool(expected["non_finite"])
        for entry in expected["non_finite"]:
            assert f"at step {entry['step']}" in save.notes[0].message


def test_folder_listings(corpus, tmp_path):
    for case, expected in cases(corpus, "listings"):
        root = tmp_path / case.name
        with (case / "listing.tsv").open() as listing:
            for row in csv.DictReader(listing, delimiter="\t"):
                if row["kind"] == "symlink":
                    (root / row["path"]).symlink_to(min(root.iterdir()).name)
                elif row["kind"] == "lfs-pointer":
                    b.write(root, {row["path"]: b.LFS_POINTER})
                else:
                    # Only its content tells that a file without a suffix is a checkpoint.
                    b.write(root, {row["path"]: b.tf_table([]) if "dqn" in row["path"] else "x"})
        found = {
            str((run.root / save.name).relative_to(root)): save
            for run in runs_in(root)
            for save in run.checkpoints
        }
        wanted = {c["name"]: c for c in expected["checkpoints"] if not c.get("symlink")}
        assert found.keys() == wanted.keys(), case
        for name, checkpoint in wanted.items():
            save = found[name]
            assert (save.step, len(save.files)) == (checkpoint["number"], checkpoint["files"])
            assert (save.step_kind == "epoch") == (checkpoint["number_means"] == "epoch"), name
            assert (not save.problems) == checkpoint["complete"], (case, save.problems)
            if checkpoint["pointers_only"]:
                assert "lfs_pointer" in kinds(saves_in(root)[name])


def test_the_sample_state_file():
    run = run_in(DATA / "samples/tf-state.txt")
    assert (run.name, run.origin.name, len(run.checkpoints)) == ("tf-state", "tf-state.txt", 217)
    assert {(save.rank, save.listed) for save in run.checkpoints} == {(4, True)}
    assert run.pointers[0].target == "iter_ckpt_rank_04-17000"
    names = [run.name for run in runs_in(DATA / "samples")]
    assert names == ["samples/lfs-listing", "samples/tf-state"]


@pytest.mark.parametrize(
    ("dropped", "complaint"),
    [
        ("no line", ""),
        ("zero_pp_rank_3_", "missing rank 3 of 8"),
        ("zero_pp_rank_7_", "missing rank 7 of 8"),
        ("5000/pytorch_model-00002", "missing shard 2 of 2: pytorch_model-00002-of-00002.bin"),
    ],
)
def test_the_sample_listing(tmp_path, dropped, complaint):
    lines = (DATA / "samples/lfs-listing.txt").read_text().splitlines(keepends=True)
    b.write(tmp_path, {"pasted.md": "".join(line for line in lines if dropped not in line)})
    saves = saves_in(tmp_path / "pasted.md")
    save = saves["checkpoint-5000"]
    assert (save.step, save.world_size, len(save.files)) == (5000, 8, 21 - bool(complaint))
    assert len(save.problems) == bool(complaint) and complaint in messages(save)
    assert (len(saves["."].files), saves["."].problems) == (4, ())
