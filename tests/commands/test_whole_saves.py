"""What belongs to a save and when it is whole, for trainers that no format knows."""

import os
import pickle

import pytest

from tests.commands.test_unseen_layouts import STEPS, resumed, state, write
from tests.formats import builders as b
from tests.formats.support import saves_in
from tests.support import LONG_AGO, ckptflow, contents

OPTIMIZER, PICKLE = b.torch_file(b.OPTIMIZER), pickle.dumps([1])


@pytest.fixture
def archive(folder_archive):
    return folder_archive


@pytest.fixture
def root(tmp_path):
    return tmp_path / "exp"


def in_turn(root, files, at):
    for index, (path, content) in enumerate(files.items()):
        os.utime(b.write(root, {path: content}) / path, (LONG_AGO + at + index,) * 2)
    for folder in (each for each in root.rglob("*") if each.is_dir()):
        os.utime(folder, (LONG_AGO, LONG_AGO))


@pytest.mark.parametrize(
    ("weights", "part", "content"),
    [
        ("net.{}.pt", "net.{}.opt.pt", OPTIMIZER),
        ("step_{}/model.pt", "data/position_{}.json", "{}"),
        ("step_{}/model.pt", "sampler/step_{}.pt", b.torch_file([1])),
        ("model_{}.pt", "dataset_{}.dat", PICKLE),
        ("model_{}.pt", "queue/tokens-{}-of-all.bin", PICKLE),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_with_a_saves_step_comes_back_with_it(
    archive, root, tmp_path, weights, part, content
):
    write(root, [{weights.format(s): state(s), part.format(s): content} for s in STEPS])
    assert resumed(archive, root, tmp_path) == weights.format(300).partition("/")[0]
    assert set(contents(tmp_path / "new")) == {weights.format(300), part.format(300)}


def test_a_file_with_a_saves_stem_belongs_to_it(root):
    stems = ("best", "last")
    write(
        root, [{f"{s}.pt": state(s), f"{s}.ema": PICKLE, f"{s}_optim.pt": OPTIMIZER} for s in stems]
    )
    assert {name: [file.path for file in s.files] for name, s in saves_in(root).items()} == {
        f"{s}.pt": [f"{s}.ema", f"{s}.pt", f"{s}_optim.pt"] for s in stems
    }


def test_data_and_results_that_share_a_number_are_no_part(root):
    data = {f"{place}_{n}.npy": PICKLE for n in range(9) for place in ("x", "data/x")}
    saves = [{f"epoch_{n}.pt": state(n), f"eval_{n}.json": "{}"} for n in (1, 2, 3)]
    write(root, [data | saves[0], *saves[1:]])
    assert [len(save.files) for save in saves_in(root).values()] == [1, 1, 1]


def test_like_folders_are_saves_whatever_their_files_are_called(archive, root, tmp_path):
    names = ("net/stage_iter_2_scale.pt", "net/stage_iter_5_scale.pt", "net/model.pt")
    write(root, [{f"zz-{s}/{name}": state(s) for name in names} for s in STEPS])
    assert resumed(archive, root, tmp_path) == "zz-300"


@pytest.mark.parametrize(
    ("folder", "sign"),
    [
        ("step_300", "step_300/_IN_PROGRESS"),
        ("step_300", "step_300/actor/.incomplete"),
        ("step_300", "step_300.unfinished"),
        ("step_300.partial", "notes.txt"),
        ("tmp_step_300", "notes.txt"),
    ],
)
def test_a_sign_of_unfinished_work(archive, root, tmp_path, folder, sign):
    saves = [{f"step_{step}/actor/model.pt": state(step)} for step in (100, 200)]
    write(root, [*saves, {f"{folder}/actor/model.pt": state(300), sign: ""}])
    assert resumed(archive, root, tmp_path) == "step_200"


def test_a_sign_holds_for_a_save_below_it(root):
    write(root, [{"round7_7/a/b/last.ckpt": b.lightning_file(7), "round7_7/.incomplete": ""}])
    assert ".incomplete marks it" in ckptflow("check", root, status=1).out


@pytest.mark.parametrize(("last", "latest"), [("progress.txt", "e0_step9"), ("a.log", "e1_step3")])
def test_what_was_always_written_last_is_a_marker(archive, root, tmp_path, last, latest):
    for at, name in enumerate(("e0_step3", "e0_step9")):
        in_turn(root, {f"{name}/model.pt": state(name), f"{name}/{last}": "a"}, at * 1800)
    in_turn(root, {"e1_step3/model.pt": state(0)}, 3600)
    assert resumed(archive, root, tmp_path) == latest


@pytest.mark.parametrize("name", ["rank{}_optimizer_5.pt", "rng_5_rank_{}.pkl"])
def test_the_ranks_of_a_first_save_have_no_gap(root, name):
    write(root, [{"model_5.pt": state(5), **{name.format(rank): OPTIMIZER for rank in (0, 2)}}])
    assert "missing rank 1" in ckptflow("check", root, status=1).out


def save_over(root, names, number):
    files = {
        n: b.torch_file({**b.OPTIMIZER, "n": number}) if "opt" in n else state(number)
        for n in names
    }
    in_turn(root, files, number * 3600)


PAIRS = [
    ("last/state_rank0.pt", "last/state_rank1.pt"),
    ("ckpt_rank0.pt", "ckpt_rank1.pt"),
    ("model.pt", "optimizer.pt"),
    ("net-1-of-2.pt", "net-2-of-2.pt"),
]


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("earlier", [1, 2])
@pytest.mark.parametrize("names", PAIRS, ids=lambda names: names[1])
def test_a_save_that_was_partly_rewritten_is_broken(archive, root, tmp_path, names, earlier):
    b.write(root, {".ckptflow-saves": ""})
    for number in range(earlier):
        save_over(root, names, number)
        archive("archive", root)
    whole = contents(root)
    save_over(root, names[:1], earlier)
    archive("archive", root, status=3)
    archive("resume", root)
    assert {name: (root / name).read_bytes() for name in names} == {n: whole[n] for n in names}


@pytest.mark.parametrize("names", PAIRS, ids=lambda names: names[1])
def test_files_an_hour_apart_are_of_two_saves_at_first_sight(root, names):
    b.write(root, {".ckptflow-saves": ""})
    save_over(root, names, 0)
    save_over(root, names[:1], 1)
    assert "of two saves" in ckptflow("check", root, status=1).out


def test_an_export_that_is_made_again_leaves_the_save_whole(archive, root):
    export = ["step_10/merged/model.pt"]
    save_over(root, ["step_10/model.pt", "step_10/optimizer.pt"], 0)
    for hour in (1, 2):
        save_over(root, export, hour)
        archive("archive", root)

    archive("restore", "exp", "--to", root.parent / "copy", "--copy")
    assert (root.parent / "copy" / export[0]).read_bytes() == (root / export[0]).read_bytes()


def test_a_frozen_file_may_stay_and_a_second_such_save_is_meant(archive, root):
    b.write(root, {".ckptflow-saves": ""})
    save_over(root, ["last/base.pt", "last/head.pt", "last/optimizer.pt"], 0)
    archive("archive", root)
    save_over(root, ["last/head.pt", "last/optimizer.pt"], 1)
    archive("archive", root)
    save_over(root, ["last/head.pt"], 2)
    assert archive.run(root, status=None)["runs"][0]["uploaded"] == []
    save_over(root, ["last/head.pt"], 3)
    archive("archive", root)
    assert len(archive.keys("/manifests/")) == 3
