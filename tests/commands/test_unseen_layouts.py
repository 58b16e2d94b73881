"""Layouts that no rule was written for, through the commands."""

import os
import pickle
import shutil

import pytest

from tests.commands.test_any_trainer import start
from tests.commands.test_health import TIGHT
from tests.formats import builders as b
from tests.support import LONG_AGO, backdate, ckptflow, contents

STEPS = (100, 200, 300)


@pytest.fixture
def archive(folder_archive):
    return folder_archive


@pytest.fixture
def root(tmp_path):
    return tmp_path / "exp"


def state(tag, **counters):
    return b.torch_file({"model": {"fc.weight": [tag]}, "optimizer": b.OPTIMIZER, **counters})


def write(root, saves, first=0):
    """Half an hour apart."""
    for index, files in enumerate(saves, first):
        for path in files:
            backdate(b.write(root, {path: files[path]}) / path, LONG_AGO + index * 1800)
            os.utime((root / path).parent, (LONG_AGO, LONG_AGO))
    return root


def resumed(archive, root, tmp_path):
    """The latest, which an empty folder must get and then name too."""
    latest = ckptflow("latest", root).path.relative_to(root)
    archive("archive", root, status=None)
    archive.prune(root, *TIGHT)
    assert (root / latest).exists()
    shutil.rmtree(root)
    new = tmp_path / "new"
    assert archive("resume", new, "--name", "exp").path == new / latest
    assert ckptflow("latest", new).path == new / latest
    assert archive("restore", "exp", "--to", "copy", "--copy").path == tmp_path / "copy" / latest
    return str(latest)


@pytest.mark.parametrize(
    "names",
    [
        ("ckpt_100.t7", "ckpt_200.t7", "ckpt_300.t7"),
        ("epoch_1.model", "epoch_2.model", "epoch_3.model"),
        ("brave-otter/a.pt", "calm-fox/a.pt", "able-yak/a.pt"),
        ("step_100/a.pt", "step_200/a.pt", "emergency/a.pt"),
        ("step_100/a.pt", "step_200/a.pt", "step_300_preempted/a.pt"),
        ("ckpt-100-red/a.pt", "ckpt-200-tan/a.pt", "ckpt-300-blue/a.pt"),
        ("step100-tokens1B/a.pt", "step200-tokens2B/a.pt", "step300-tokens3B/a.pt"),
    ],
    ids=lambda names: names[-1],
)
def test_the_newest_save_is_found_whatever_its_name(archive, root, tmp_path, names):
    write(root, [{n: b.training_state(s)} for n, s in zip(names, STEPS, strict=True)])
    assert resumed(archive, root, tmp_path) == names[-1].partition("/")[0]


@pytest.mark.parametrize("is_a_copy", [False, True])
def test_a_step_that_starts_anew_with_each_epoch(archive, root, tmp_path, is_a_copy):
    names = ("ckpt_epoch0_iter100.pt", "ckpt_epoch0_iter200.pt", "ckpt_epoch1_iter50.pt")
    write(root, [{name: state(name)} for name in names])
    if is_a_copy:
        backdate(root, LONG_AGO)
    assert resumed(archive, root, tmp_path) == names[-1]


@pytest.mark.parametrize("side", [{"config.yaml": "lr: 1\nstep: {}"}, {"metrics.csv": "{}"}])
def test_a_save_may_hold_its_step_in_a_config_or_a_log(archive, root, tmp_path, side):
    for step in STEPS:
        files = {name: text.format(step) for name, text in side.items()}
        write(root / str(step), [files | {"model.pt": b.training_state(step)}], step)
    assert resumed(archive, root, tmp_path) == "300"


def test_folders_named_in_words_say_how_to_make_them_saves(root):
    write(root, [{"one/a.pt": b.training_state(5)}, {"other/a.pt": b.training_state(9)}])
    assert f"create the empty file {root}/.ckptflow-saves" in ckptflow("latest", root, status=2).err
    (root / ".ckptflow-saves").touch()
    assert ckptflow("latest", root).path == root / "other"


@pytest.mark.parametrize(
    ("name", "counters"),
    [
        ("model_{}/model.pt", {}),
        ("2024-03-0{}_10-00-00/model.pt", {}),
        ("best_model_{}.pt", {"epoch": 10}),
        ("agent_{}.pt", {"step": 1000}),
        ("model_task_{}.pt", {}),
        ("model_lr0.{}_epoch9.pt", {}),
    ],
)
def test_what_may_be_another_experiment_is_kept(archive, root, name, counters):
    write(root, [{name.format(n): state(n, **counters)} for n in (1, 2, 3)])
    archive("archive", root)
    assert "may be an experiment of its own" in archive.prune(root, *TIGHT).out
    assert len(contents(root)) == 3
    shutil.rmtree(root)
    archive("finish", "exp", "--gone")
    archive("expire", "exp", *TIGHT, "--apply")
    assert len(archive.keys("/manifests/")) == 3


@pytest.mark.parametrize(
    ("name", "counters", "config"),
    [
        ("model_{}.pt", lambda n: {}, ""),
        ("model_{}.pt", lambda n: {"step": n * 1000}, ""),
        ("model_{}00.pt", lambda n: {"epoch": 0}, ""),
        ("my_exp_{}00.pt", lambda n: {}, ""),
        ("seed1_model_{}.pt", lambda n: {}, ""),
        ("round_{}/model.pt", lambda n: {}, ""),
        ("net_{}/model.pt", lambda n: {}, "patterns = ['net_{step}']"),
    ],
)
def test_saves_are_pruned_all_the_same(archive, root, tmp_path, name, counters, config):
    (tmp_path / "ckptflow.toml").write_text(config)
    archive("archive", write(root, [{name.format(n): state(n, **counters(n))} for n in (1, 2, 3)]))
    archive.prune(root, *TIGHT)
    assert set(contents(root)) - {".ckptflow-saves"} == {name.format(3)}


@pytest.mark.parametrize(
    ("part", "content"),
    [
        ("rng_state_{}.pt", b.torch_file()),
        ("data_state_{}.pt", b.torch_file()),
        ("replay_buffer_{}.hdf5", b.hdf5_file()),
        ("model_{}.states", pickle.dumps([1])),
        ("ema/model_{}.pt", b.torch_file({"model": {}})),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_save_without_its_state_is_passed_over(archive, root, tmp_path, part, content):
    saves = [{f"model_{s}.pt": b.training_state(s), part.format(s): content} for s in STEPS]
    del saves[-1][part.format(300)]
    assert resumed(archive, write(root, saves), tmp_path) == "model_200.pt"
    assert (tmp_path / "new" / part.format(200)).is_file()


@pytest.mark.parametrize("other", ["best.pt", "best/model.pt", "pretrained/model.pt"])
def test_the_folder_of_saves_outranks_what_lies_beside_it(archive, root, tmp_path, other):
    saves = [{f"checkpoints/ckpt_{step}.pt": b.training_state(step)} for step in STEPS]
    write(root, [{other: b.training_state(50), "config.yaml": "lr: 1"}, *saves])
    assert resumed(archive, root, tmp_path) == "checkpoints/ckpt_300.pt"
    assert (tmp_path / "new/config.yaml").is_file()


def test_resume_brings_back_the_runs_below_too(archive, root):
    archive("archive", write(root, [{"ckpt_1.pt": state(1)}, {"probe/ckpt_7.pt": state(2)}]))
    shutil.rmtree(root)
    assert archive("resume", root).path == root / "ckpt_1.pt"
    assert contents(root)["probe/ckpt_7.pt"] == state(2)


@pytest.mark.parametrize("name", ["ckpt/2025-01-0{}_10-00-00", "checkpoints/000{}00"])
def test_a_first_save_without_siblings_does_not_split_the_run(archive, root, tmp_path, name):
    for number in (1, 2, 3):
        files = {f"{name.format(number)}/parts/model.pt": b.training_state(number * 100)}
        archive("archive", write(root, [files], number))
    assert resumed(archive, root, tmp_path) == name.format(3)


def test_numbered_pickles_stay_saves_in_a_folder_of_another_name(archive, root):
    content = pickle.dumps({"params": [1], "opt_state": [2]})
    archive("archive", write(root, [{f"checkpoints/{step}.pkl": content} for step in STEPS]))
    path = archive("restore", "exp/checkpoints", "--to", "new", "--copy").path
    assert ckptflow("latest", "new").path == path


def test_latest_does_not_take_an_unknown_save_for_none(root):
    b.write(root, {"backup/yolo_100.weights": bytes(range(256))})
    assert "yolo_100.weights" in ckptflow("latest", root, status=3).err


def test_files_above_the_run_come_back_or_are_counted(archive, root, tmp_path):
    start(root, 0, 10), start(root, 1, 20)
    b.write(root, {"config.yaml": "a", "tokenizer/vocab.txt": "b", "notes/plan.txt": "c"})
    assert "notes/ (outside the run's folder" in archive("check", root, "--left-out").out
    archive("archive", root)
    b.write(root, {"lightning_logs/version_1/hparams.yaml": "lr: 0.2\n"})
    archive("archive", root / "lightning_logs/version_1")

    archive("restore", "exp", "--to", "new", "--copy")
    assert {"config.yaml", "tokenizer/vocab.txt"} < set(contents("new"))
    assert contents("new")["lightning_logs/version_1/hparams.yaml"] == b"lr: 0.2\n"


def test_unlike_runs_share_no_files_and_one_counts_them(archive, root):
    write(root, [{"a/ckpt_1.pt": state(1), "b/ckpt_1.pt": state(2), "plan.txt": "to do"}])
    assert archive("check", root, "--left-out").out.count("../plan.txt") == 1
    archive("archive", root)
    assert not archive.keys("plan.txt")


def test_a_pointer_above_the_saves_names_the_restored_one(archive, root, tmp_path):
    write(root, [{f"checkpoints/ckpt_{step}.pt": b.training_state(step)} for step in STEPS])
    archive("archive", b.write(root, {"latest.txt": f"{root}/checkpoints/ckpt_300.pt\n"}))
    path = archive("restore", "exp", "--to", "new", "--step", 100, "--copy").path
    assert (tmp_path / "new/latest.txt").read_text() == f"{path}\n"


def test_a_run_that_is_one_checkpoint_leaves_its_secrets_out(archive, root):
    b.trainer_checkpoint(root.parent, 10, name=root.name)
    b.write(root, {"id_rsa": "a", "job.sh": "API_KEY=" + "a1" * 20, "notes.txt": "b"})
    archive("archive", root)
    assert archive.keys("notes.txt") and not archive.keys("id_rsa") + archive.keys("job.sh")
    assert archive("check", root, "--left-out").out.count("may be a secret") == 2


def test_status_on_another_machine_says_what_is_left_out(hosts, tmp_path):
    root = write(tmp_path / "a/exp", [{"ckpt_1.pt": state(1), "a.log": "1", "data/a.txt": "2"}])
    hosts("a", "run", "--direct", root)
    listed = hosts("b", "status", "exp", "--left-out").out
    assert "1 file, 1 B, and 1 whole folder" in listed and "a.log (a log" in listed


def test_the_best_of_all_starts(archive, root):
    for version, loss in enumerate((0.1, 0.5)):
        path = start(root, version, version * 10 + 10)
        os.rename(path, path.with_name(f"{path.stem}-val_loss={loss}.ckpt"))
    archive("archive", root)
    best = archive("restore", "exp", "--to", "new", "--best", "val_loss", "--copy").path
    assert best.name == "epoch=0-step=10-val_loss=0.1.ckpt"


def test_a_sweep_over_versions_stays_one_without_its_folders(archive, root):
    start(root, 0, 30, hparams="model: org/a\n"), start(root, 1, 10, hparams="model: org/b\n")
    archive("archive", root)
    ckptflow("latest", root, status=2)
    shutil.rmtree(root)
    assert "other settings" in archive("resume", root, status=2).err
    assert "other settings" in archive("restore", "exp", "--to", "new", status=2).err


def test_a_loggers_id_may_lack_a_digit(root):
    names = [f"proj/{each}/checkpoints/last.ckpt" for each in ("zk3j9a1x", "qwhzrtpm")]
    write(root, [{name: b.lightning_file(step)} for step, name in enumerate(names, 1)])
    assert ckptflow("latest", root).path == root / names[-1]
