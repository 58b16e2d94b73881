"""The gauntlet's trainers and faults, and a job that runs a line of docs/launching.md."""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.flows.support import alive, eventually
from tests.support import PROGRAM, PROJECT
from tests.trainers.support import ON_THIS_MACHINE, PYTHON, SCRIPTS

PAGE = PROJECT / "docs/launching.md"
ALL_STEPS, AFTER_THE_GOOD_SAVE = [*range(1, 9)], [*range(5, 9)]


def table(heading):
    """The rows of the first table under that heading of the page, by their first cell."""
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def words_of(row):
    """What follows `ckptflow` in its line."""
    return shlex.split(re.fullmatch("`ckptflow (.*)`", row["Line"])[1])


@dataclass(frozen=True)
class Trainer:
    title: str  # of its rows in the page
    script: str
    good_save: tuple[str, ...]  # a glob for a file of each save of step 4
    has_tensors: bool = True

    def meets(self, fault):
        return self.has_tensors or fault != "nan"

    @property
    def words(self):
        return words_of(table("The line to use")[self.title])


_CHECKPOINT_4 = ("out/checkpoint-4/trainer_state.json",)
TRAINERS = {
    "finding": Trainer("Trainer, finding its save", "with_trainer_finding.py", _CHECKPOINT_4),
    "given": Trainer("Trainer, given its save", "with_trainer.py", _CHECKPOINT_4),
    "lightning": Trainer("Lightning under Hydra", "with_lightning.py", ("outputs/**/*=4.ckpt",)),
    "orbax": Trainer("Orbax", "with_orbax.py", ("out/4/_CHECKPOINT_METADATA",)),
    "keras": Trainer(
        "Keras", "with_keras.py", ("out/backup/latest.weights.h5", "out/model-02.keras")
    ),
    "ddp": Trainer("DDP under torchrun", "with_ddp.py", ("out/snapshot.pt",)),
    "xgboost": Trainer("XGBoost", "with_xgboost.py", ("out/model_4.ubj",), has_tensors=False),
}
KERAS_IN_ONE_FOLDER = Trainer(
    "Trainer, given its save", "with_keras_given.py", ("out/model-02.weights.h5",)
)
FAULTS = {
    "kill": "Kill",
    "midsave": "Kill in mid-save",
    "term": "TERM",
    "nan": "NaN",
    "hang": "Hang",
}
DISKS = ("same", "empty")


class Job:
    """A trainer's script as train.py in the working directory, and the journal that it keeps."""

    def __init__(self, trainer, start):
        self.trainer, self._start = trainer, start
        self.journal, self.archive = Path("journal").absolute(), Path("archive").absolute()
        self.journal.touch()
        self.archive.mkdir()
        Path("tmp").mkdir()
        Path("train.py").symlink_to(SCRIPTS / trainer.script)
        self.environment = ON_THIS_MACHINE | {
            "CKPTFLOW_ARCHIVE": str(self.archive),
            "GAUNTLET_JOURNAL": str(self.journal),
            "KERAS_BACKEND": "jax",
            "KERAS_HOME": os.path.abspath("tmp"),
            "PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}",
            "TMPDIR": os.path.abspath("tmp"),
        }

    def start(self, *flags, host="a", arguments=()):
        """The page's line, with more flags for `exec` and more arguments for the script."""
        command, *rest = self.trainer.words
        line = [*PROGRAM, command, *flags, *rest, *arguments]
        return self._start(*line, CKPTFLOW_HOST=host, **self.environment)

    def start_alone(self):
        """The line's own command, without ckptflow."""
        words = self.trainer.words[self.trainer.words.index("--") + 1 :]
        command = re.sub(r"( --\S+)? \S*\{checkpoint}\S*", "", " ".join(words))
        return self._start(*command.split(), **self.environment)

    def lose_the_disk(self):
        shutil.rmtree(self.trainer.words[1])

    @property
    def starts(self):
        """The steps that each start has trained."""
        parts = self.journal.read_text().split("start\n")[1:]
        return [[*map(int, re.findall(r"step (\d+)\n", part))] for part in parts]

    @property
    def weights(self):
        """A hash of those that the last start ended with."""
        found = re.search(r"weights (\w+)\n\Z", self.journal.read_text())
        return found and found[1]

    def wait_for(self, running, line):
        self._wait(running, lambda: line in self.journal.read_text().splitlines(), line)

    def wait_for_the_good_save(self, running, *, archived):
        def is_there(glob):
            file = next(Path().glob(glob), None)
            return file and (not archived or self._is_archived(file))

        self.wait_for(running, "step 5")
        self._wait(running, lambda: all(map(is_there, self.trainer.good_save)), "the good save")

    def let_the_fault_come(self):
        with self.journal.open("a") as file:
            file.write("go\n")

    def _is_archived(self, file):
        manifests = self.archive.glob("runs/**/_meta/manifests/*.json")
        return any(
            file.match(each["path"]) and each["mtime_ns"] == file.stat().st_mtime_ns
            for manifest in manifests
            for each in json.loads(manifest.read_text())["files"]
        )

    def _wait(self, running, check, what):
        eventually(lambda: check() or running.process.poll() is not None, what)
        assert check(), f"the job ended before {what}"


def kill(running):
    """As when the machine vanishes: no process gets to react."""
    family = running.family()
    running.kill_all()
    eventually(lambda: not alive(family), "every process to end")


def status_of(running):
    return running.process.wait(timeout=900)
