"""A command, and all that the oracle sees of it."""

from dataclasses import dataclass
from typing import NamedTuple

from tests.simulation.layouts import METRIC


class Rules(NamedTuple):
    keep_last: int = 0
    keep_best: int = 0
    keep_every: int = 0
    min_keep: int = 1
    grace: str = ""

    def settings(self):
        given = {key: value for key, value in self._asdict().items() if value}
        return given | ({"metric": METRIC} if self.keep_best else {})

    def flags(self):
        return [w for k, v in self.settings().items() for w in (f"--{k.replace('_', '-')}", v)]


@dataclass
class Call:
    words: list
    host: str
    folder: object = None  # the one that it names
    prunes: Rules | None = None
    expires: Rules | None = None
    as_policy: bool = False

    @property
    def command(self):
        return self.words[0]

    @property
    def may_write(self):
        return bool(self.prunes) or self.command in ("resume", "restore")


class View(NamedTuple):
    disks: dict  # a Listing for each folder in sight
    archive: object

    def stored(self):
        return self.archive.versions.values()


@dataclass
class Step:
    call: Call
    before: View
    after: View
    result: object
    first_half: list | None = None  # what it had in sight before it was paused, if it was

    @property
    def late(self):
        return self.first_half is not None

    @property
    def undisturbed(self):
        return self.result.status == 0 and not self.late

    def files(self, view):
        return view.disks[self.call.folder].files


class Violation(NamedTuple):
    rule: str
    text: str
