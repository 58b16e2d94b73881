"""The net: what may be training state comes back, though ckptflow cannot tell what it is."""

import os
import random
import shutil
from pathlib import Path

import pytest

from tests.commands.random_trainer import write
from tests.support import LONG_AGO, Trainer, ckptflow, contents, torch_file
from tests.watching.support import job

NOISE = {"train.log": b"1\n", "data/0.npy": b"\0\1" * 99, ".env": b"API_KEY=abc\n"}


@pytest.fixture
def archive(folder_archive):
    return folder_archive


def save(archive, turn, *names, size=1000, root=Path("exp")):
    """Writes the files ten minutes after the last turn's, and archives them."""
    files = {name: random.Random(f"{turn}{name}").randbytes(size) for name in names}
    for name, data in files.items():
        write(root / name, data)
        os.utime(root / name, (LONG_AGO + 600 * turn,) * 2)
    archive("archive", root, "--name", "exp")
    return files


def on_an_empty_disk(archive, *flags, status=0):
    shutil.rmtree("new", ignore_errors=True)
    return archive("resume", "new", "--name", "exp", *flags, status=status)


def launch(archive, *command, status=0):
    line = "exec", "new", "--name", "exp", "--archive", archive.location, "--", *command
    return ckptflow(*line, status=status)


def test_the_last_states_stay_and_the_newest_comes_back(archive):
    for name, data in NOISE.items():
        write(Path("exp", name), data)
    states = [save(archive, turn, "brain", "deep/q.tbl") for turn in range(5)]

    resumed = on_an_empty_disk(archive)

    assert (resumed.path, contents("new")) == (Path("new").absolute(), states[-1])
    assert "could not check" in resumed.err
    stored = [row for row in archive.table("checkpoints") if row["archive_uri"]]
    assert list(map(archive.contents, stored)) == states[-3:]
    assert "Resume from  unknown files" in archive("status", "exp").out
    archive("report", "--out", "page.html")
    assert "as they were" in Path("page.html").read_text()


def test_only_a_command_that_needs_a_path_is_refused(archive):
    state = save(archive, 0, "brain")
    assert "patterns" in launch(archive, "echo", "{checkpoint}", status=3).err
    launch(archive, "test", "-s", "new/brain")
    assert contents("new") == state


def test_each_place_of_a_job_comes_back(archive):
    Trainer("exp/fold_0").save(10, 20)
    Trainer("exp/fold_1", seed=1, clock=LONG_AGO + 5000).save(10)
    write(Path("exp/plans.json"), b"{}")
    archive("archive", "exp")

    launch(archive, "true")

    places = {path.rpartition("/")[0] or path for path in contents("new")}
    assert places == {"plans.json", "fold_0/checkpoint-20", "fold_1/checkpoint-10"}


def test_weights_alone_are_gone_on_from_only_when_asked(archive):
    Trainer("exp").save(10, 20, resumable=False)
    archive("archive", "exp")
    assert "--weights-only" in on_an_empty_disk(archive, status=3).err
    assert on_an_empty_disk(archive, "--weights-only").path.name == "checkpoint-20"


def test_an_unchecked_save_that_is_suddenly_short_is_kept_but_passed_over(archive):
    for turn, size in enumerate((1000, 1000, 400), 1):
        save(archive, turn, f"model_{turn}00.ubj", size=size)
    assert on_an_empty_disk(archive).path.name == "model_200.ubj"
    archive("accept", "exp", "--step", 300)
    assert on_an_empty_disk(archive).path.name == "model_300.ubj"


def test_a_smaller_save_that_the_job_went_on_from_was_meant(archive):
    for turn, size in enumerate((1000, 1000, 400, 400), 1):
        save(archive, turn, f"model_{turn}00.ubj", size=size)
    assert on_an_empty_disk(archive).path.name == "model_400.ubj"
    assert archive.names(health="bad") == []


def test_a_guess_is_not_slimmed(archive):
    for turn in range(1, 6):
        save(archive, turn, f"zork_{turn}00.dat", f"opt_{turn}00.dat")
    Path("exp/zork_200.dat").unlink(), Path("exp/opt_200.dat").unlink()
    save(archive, 6, "zork_600.dat", "opt_600.dat")
    before = archive.keys("/_data/")
    assert "only its name suggests" in archive("slim", "exp", "--keep-full", 1).out
    archive("slim", "exp", "--keep-full", 1, "--apply")
    assert archive.keys("/_data/") == before != []


def test_a_folder_that_fell_behind_gets_the_newer_state_but_keeps_its_config(archive):
    Trainer("exp").save(10)
    write(Path("exp/config.yaml"), b"lr: 1")
    old = save(archive, 1, "curriculum.dat")
    on_an_empty_disk(archive)
    Trainer("new", seed=1, clock=LONG_AGO + 600).save(20)
    write(Path("new/config.yaml"), b"lr: 2")
    new = save(archive, 2, "curriculum.dat", root=Path("new"))

    assert archive("resume", "exp").path.name == "checkpoint-20"

    found = contents("exp")
    assert (found["curriculum.dat"], found["config.yaml"]) == (new["curriculum.dat"], b"lr: 1")
    assert old["curriculum.dat"] in contents("exp/.ckptflow-displaced").values()


@pytest.mark.parametrize("name", ["study.db", "checkpoint.sqlite", "train_progress.pkl"])
def test_a_suffix_or_a_word_that_data_has_too_loses_no_state(archive, name):
    state = save(archive, 0, name)
    on_an_empty_disk(archive)
    assert contents("new") == state


def test_a_file_that_holds_a_secret_stays_out_whatever_its_name_and_size(archive):
    secret = b'{"api_key": "sk-' + b"a1B2" * 12 + b'"}'
    write(Path("exp/agent.json"), secret)
    write(Path("exp/setup.json"), secret + b" " * 9000)
    state = save(archive, 0, "brain")
    on_an_empty_disk(archive)
    assert contents("new") == state


@pytest.mark.parametrize("left", [{"m.dat": b""}, {".incomplete": b""}])
def test_a_state_that_was_only_begun_is_passed_over(archive, left):
    whole = [save(archive, turn, "w.dat", "m.dat") for turn in (0, 1)][-1]
    for name, data in left.items():
        write(Path("exp", name), data)
        os.utime(Path("exp", name), (LONG_AGO + 1300,) * 2)
    save(archive, 2, "w.dat")

    assert "accept" in archive("resume", "exp").err
    assert {p: data for p, data in contents("exp").items() if "ckptflow" not in p} == whole


def test_a_link_to_an_unknown_file_comes_back(archive):
    write(Path("exp/state_b.dat"), b"")
    os.symlink("state_b.dat", "exp/current")
    state = save(archive, 0, "state_a.dat", "state_b.dat")
    on_an_empty_disk(archive)
    assert (os.readlink("new/current"), contents("new")["current"]) == (
        "state_b.dat",
        state["state_b.dat"],
    )


def test_the_earlier_members_of_a_guessed_series_come_back_if_they_were_still_there(archive):
    for turn in (1, 2, 3, 4):
        if turn == 4:
            Path("exp/delta_2.bin").unlink()
        save(archive, turn, f"delta_{turn}.bin")
    on_an_empty_disk(archive)
    assert contents("new").keys() >= contents("exp").keys() == {f"delta_{n}.bin" for n in (1, 3, 4)}
    assert "delta_2.bin" not in contents("new")


def test_numbered_files_that_are_saved_over_together_are_peers(archive):
    for turn in (0, 1):
        for agent in range(4):
            write(path := Path(f"exp/agent_{agent}.pt"), torch_file({"w": [turn, agent]}))
            os.utime(path, (LONG_AGO + 600 * turn + 5 * agent,) * 2)
        archive("archive", "exp")
    peers = contents("exp")

    archive.prune("exp", "--keep-last", 1)
    on_an_empty_disk(archive)

    assert contents("new") == contents("exp") == peers


@pytest.mark.slow
def test_an_output_that_never_rests_does_not_hold_back_the_state(archive):
    Path("ckptflow.toml").write_text('[timers]\nquiet = "0.3s"')
    script = f"""
from pathlib import Path
os.mkdir("new")
with open("new/md.xtc", "wb", buffering=0) as trajectory:
    for step in range(600):
        trajectory.write(bytes(50))
        if step % 40 == 5:
            Path("new/md.cpt").write_bytes(bytes([1]) + os.urandom(500))
        if any(Path({archive.location!r}).glob("**/manifests/*")):
            sys.exit(0)
        time.sleep(0.05)
sys.exit(1)
"""
    launch(archive, *job(script))
    state = contents("new")
    on_an_empty_disk(archive)
    assert contents("new") == state
