"""Names that are not UTF-8, locales that are not, and names that would steer a terminal."""

import csv
import io
import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptflow.catalog.spelling import exact, spelled
from tests.formats import builders as b
from tests.support import PROGRAM, REAL_RUNS, Archive, Trainer, ckptflow, contents

LATIN = os.fsdecode(b"caf\xe9")
STEERING = "a\x1b[31m\x07\x9b\rb"
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def in_ascii(*command, status=0):
    done = subprocess.run(command, env=os.environ | ASCII, capture_output=True)
    assert done.returncode == status, done.stderr
    return done


def test_latin_1_names_come_back_under_their_bytes(tmp_path, monkeypatch):
    (tmp_path / LATIN).mkdir()
    monkeypatch.chdir(LATIN)
    archive = Archive(tmp_path / LATIN / f"{LATIN}-archive")
    files = {f"{LATIN}_{step}.pt": b.training_state(step) for step in (1, 2)}
    files |= {"last_checkpoint": b"caf\xe9_2.pt", f"{LATIN}.yaml": "lr: 1", "config.json": "{}"}
    before = contents(b.write(Path(LATIN), files))

    for _ in range(2):
        assert archive.run(LATIN)["findings"] == []
    archive("pin", LATIN, f"{LATIN}_1.pt")
    archive("verify", "--deep")
    shutil.rmtree(LATIN)

    assert archive("resume", LATIN).path == Path(LATIN, f"{LATIN}_2.pt").absolute()
    archive("restore", LATIN, "--checkpoint", f"{LATIN}_1.pt", "--copy", "--to", LATIN)
    assert contents(LATIN) == before
    rows = archive("query", "SELECT run, name FROM checkpoints ORDER BY 2", "--format", "csv").out
    assert rows.split()[1:] == [rf"caf\xe9,caf\xe9_{step}.pt" for step in (1, 2)]


@pytest.mark.parametrize("name", REAL_RUNS)
@pytest.mark.quick_cases(2)
def test_every_format_is_resumed_in_a_latin_1_folder(folder_archive, real_run, name):
    folder = real_run(name)
    folder = folder.rename(folder.with_name(LATIN))
    latest = folder_archive("latest", folder, status=None)

    folder_archive("archive", folder)
    shutil.rmtree(folder)

    assert folder_archive("resume", folder, status=latest.status).out == latest.out


def test_s3_refuses_only_the_save_whose_key_it_cannot_hold(s3_location):
    archive, trainer = Archive(s3_location), Trainer(LATIN).save(10, 20, 30)
    b.write(trainer.folder, {f"{LATIN}.yaml": "lr: 1", f"checkpoint-20/{LATIN}.txt": "x"})

    [error] = archive.run(LATIN, status=3)["errors"]

    assert "S3 only takes names in UTF-8" in error
    assert archive.stored_names() == ["checkpoint-10", "checkpoint-30"]
    archive("restore", LATIN, "--to", "back")
    assert Path("back", f"{LATIN}.yaml").read_text() == "lr: 1"


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([b"\\", b"x", b"e9", b"5c", b"\xe9", "é".encode()])))
def test_the_catalog_gives_back_any_path(pieces):
    paths = [os.fsdecode(b"".join(pieces)), None]
    text, nothing = spelled(paths)

    assert exact([text.encode().decode(), nothing]) == paths


def test_a_run_is_the_same_in_an_ascii_locale(folder_archive):
    trainer = Trainer(Path("modèle").absolute()).save(10)
    trainer.path(10, "é.txt").write_text("x")
    before, at = contents("modèle"), ("--archive", folder_archive.location)
    folder_archive.run("modèle", "--name", "été")
    shutil.rmtree("modèle")

    done = in_ascii(*PROGRAM, "resume", "modèle", "--name", "été", *at)

    assert done.stdout == bytes(trainer.path(10)) + b"\n"
    assert contents("modèle") == before
    assert [row["run"] for row in folder_archive.table("checkpoints")] == ["été"]


def test_python_in_an_ascii_locale_is_told_what_to_set():
    done = in_ascii(sys.executable, "-c", r"import ckptflow; ckptflow.latest('\xe9')", status=1)

    assert b"UsageError" in done.stderr.splitlines()[-1]
    assert b"PYTHONUTF8=1" in done.stderr


def test_a_terminal_gets_the_spelling_and_a_pipe_no_escape():
    path = Trainer(Path(STEERING + LATIN).absolute()).save(10).path(10)
    command = [*PROGRAM, "latest", path.parent]
    screen, terminal = pty.openpty()

    subprocess.run(command, stdout=terminal, stderr=terminal, check=True)
    shown = os.read(screen, 4096).decode().strip()
    os.close(screen), os.close(terminal)

    piped = subprocess.run(command, capture_output=True, text=True)
    assert (piped.returncode, piped.stdout, piped.stderr.strip().isprintable()) == (2, "", True)
    assert json.loads(subprocess.check_output([*command, "--json"]))["path"] == str(path)
    assert shown.isprintable()
    assert subprocess.check_output(["bash", "-c", f"printf %s {shown}"]) == bytes(path)


def test_csv_holds_no_escape_and_no_formula(folder_archive):
    folder_archive.run(Trainer(STEERING).save(10).folder)
    sql = "SELECT run, ' =1+1', chr(10) || '@A1', 'a' || chr(10) || 'é\xa0', -1 FROM runs"

    out = ckptflow("query", sql, "--format", "csv", "--archive", folder_archive.location).out

    row = [r"a\x1b[31m\x07\x9b\rb", "' =1+1", "'\n@A1", "a\né\xa0", "-1"]
    assert list(csv.reader(io.StringIO(out)))[1] == row
