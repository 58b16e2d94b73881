"""What the trainers really wrote, and what the product has had a chance to learn of it."""

from dataclasses import dataclass, field

from tests.simulation.layouts import name_of


@dataclass(eq=False)
class Job:
    number: int
    family: int  # shared by jobs that took each other's place, one after the other
    prepared: bool = False  # resume or restore was there before the product saw a save of it
    replaces: set | None = None  # the saves that were archived when it turned up as a stranger
    lost_trace: bool = False  # a folder of it once had no evidence of belonging to it


@dataclass(eq=False)
class Save:
    serial: int  # the true order
    job: Job
    writer: object  # the Folder
    step: int
    loss: float
    files: dict
    times: set  # every mtime that the product may take for its time
    finished: bool = True
    sightings: list = field(default_factory=list)  # commands that could note its arrival
    arrived: bool = False  # its weights have been in the archive
    archived: bool = False  # all of it has

    def __post_init__(self):
        self.parts = {}
        for path, data in self.files.items():
            self.parts.setdefault(name_of(path), {})[path] = data
        self.weights = [next(iter(part.items())) for part in self.parts.values()]

    def __str__(self):
        return f"#{self.serial} (step {self.step} of job {self.job.number})"

    def is_in(self, *holders):
        """Whole: each part lies in one of these folders or versions."""
        return self.finished and all(
            any(part.items() <= files.items() for files in holders) for part in self.parts.values()
        )


@dataclass(frozen=True)
class Rollback:
    step: int
    targets: list
    newest: int  # the serial of the newest save at the time
    folder: object = None  # the one that was restored into


class Truth:
    def __init__(self):
        self.saves = []
        self.written = {}  # the save, or None for a side file, by (path, bytes)
        self.versions = {}  # the files of every version that was ever seen in the archive
        self.commands = 0
        self.unfinished = set()  # commands that may have noted only some of what they saw
        self.pins = {}  # the pinned version's files, by its key
        self.rollbacks = []  # all that may be in force
        self.binding_rollback = None  # one that surely is
        self.rivals = False  # folders have saved without knowing of each other's saves
        self.two_writers = False  # and right now the product cannot have missed it
        self.registry_lost = False
        self.expiry_unfinished = False
        self.uploaded_again = {}  # how often, by save, since a trainer last wrote

    def add(self, save):
        self.saves.append(save)
        self.written |= dict.fromkeys(save.files.items(), save)
        self.binding_rollback = None
        self.uploaded_again.clear()

    def touched(self, *holders):
        """The saves of which these folders or versions hold any file, oldest first."""
        found = {self.written.get(item) for files in holders for item in files.items()}
        return [save for save in self.saves if save in found]

    def whole(self, *holders):
        return [save for save in self.touched(*holders) if save.is_in(*holders)]

    def next_command(self, in_sight):
        self.commands += 1
        for save in in_sight:
            if not save.arrived:
                save.sightings.append(self.commands)
            if save.job.replaces is None:
                earlier = {s for s in self.saves if s.archived and s.job is not save.job}
                save.job.replaces = set() if save.job.prepared else earlier
        return self.commands

    def note_archive(self, versions):
        self.versions = versions | self.versions
        held = {item for files in versions.values() for item in files.items()}
        for save in self.touched(*versions.values()):
            save.arrived |= held.issuperset(save.weights)
            save.archived |= save.is_in(*versions.values())
        families = {}
        for key, files in versions.items():
            families.setdefault(key.run, set()).update(s.job.family for s in self.touched(files))
        self.rivals |= any(len(each) > 1 for each in families.values())
