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
    width: int = 1  # of its model
    counts_anew: bool = False  # a person has said so


@dataclass(eq=False)
class Start:
    """One launch of a trainer, on one host with one clock. Its steps only rise."""

    number: int  # the true order, among rollbacks too
    at: int  # the number of the last command before it
    setting: tuple  # its folder's host, name and skew
    parent: object  # the Save that it has loaded
    recorded: bool = False  # surely
    must_reach: int = 0  # below this step, it may be taken for one that has ignored its save
    has_ignored: bool = False  # and must be
    rejected: bool = False  # from now on
    saves: list = field(default_factory=list)  # the finished ones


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
    met: int = 0  # the command by which it had arrived
    start: Start | None = None
    parent: object = None  # the Save that its trainer had written or loaded last
    is_astray: bool = False  # it was copied in before any archive had it, so it looks new
    rejected: bool = False
    may_be_rejected: bool = False

    def __post_init__(self):
        self.parts = {}
        for path, data in self.files.items():
            self.parts.setdefault(name_of(path), {})[path] = data
        self.weights = [next(iter(part.items())) for part in self.parts.values()]

    def __str__(self):
        return f"#{self.serial} (step {self.step} of job {self.job.number})"

    def ancestry(self):
        save = self
        while save:
            yield save
            save = save.parent

    def is_in(self, *holders):
        """Whole: each part lies in one of these folders or versions."""
        return self.finished and all(
            any(part.items() <= files.items() for files in holders) for part in self.parts.values()
        )


@dataclass(eq=False)
class Rollback:
    step: int
    targets: list
    number: int  # its place among the starts
    at: int  # its command
    folder: object  # the one that was restored into
    is_sure: bool  # to have taken hold


class Truth:
    def __init__(self):
        self.saves = []
        self.written = {}  # the save, or None for a side file, by (path, bytes)
        self.versions = {}  # the files of every version that was ever seen in the archive
        self.commands = 0
        self.unfinished = set()  # commands that may have noted only some of what they saw
        self.pins = {}  # the pinned version's files, by its key
        self.rollbacks = []  # all that may be in force
        self.went_back = []  # the numbers of all that there ever were
        self.starts = []
        self.rivals = False  # folders have saved without knowing of each other's saves
        self.two_writers = False  # and right now the product cannot have missed it
        self.registry_lost = False
        self.expiry_unfinished = False
        self.uploaded_again = {}  # how often, by save, since a trainer last wrote

    def add(self, save):
        self.saves.append(save)
        self.written |= dict.fromkeys(save.files.items(), save)
        self.uploaded_again.clear()

    def next_number(self):
        return len(self.starts) + len(self.went_back) + 1

    def doubt_rollbacks(self):
        for rollback in self.rollbacks:
            rollback.is_sure = False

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
            save.met = save.met or self.commands * save.archived
        families = {}
        for key, files in versions.items():
            families.setdefault(key.run, set()).update(s.job.family for s in self.touched(files))
        self.rivals |= any(len(each) > 1 for each in families.values())
