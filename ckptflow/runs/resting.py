"""Watches saves that keep being replaced, for a moment at which they are whole and at rest."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from ckptflow import pulse
from ckptflow.lineage.times import STEADY, last_activity, size_of, writing_time
from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.runs.search import RunFolder, rescan
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import RunScan
from ckptflow.workdir.writers import open_for_writing, stamps_of

_SHORTEST_REST = 0.02  # longer than a tick of the clock that stamps files
_WRITTEN_ONCE = ("config", "tokenizer")
_SIGNS_OF_TWO_SAVES = 4  # a file that is written again shrinks, and then is whole
_SLOWEST_WRITER = 20  # times the usual time to write a save

_Key = tuple[str, str]  # a series, and a file's path within each of its saves


def changed_at(scan: RunScan, files: Iterable[FileEntry]) -> float:
    return max((scan.source.changed_at(file.token) or 0 for file in files), default=0)


def unsteady_among(
    folder: RunFolder, saves: Sequence[Checkpoint], scanned_at: float
) -> list[Checkpoint]:
    """Those that were new when they were scanned, and do not stay as they were for a moment."""
    new = [save for save in saves if scanned_at - changed_at(folder.scan, save.files) < STEADY]
    if not new:
        return []
    age = time.time() - max(changed_at(folder.scan, save.files) for save in new)
    time.sleep(min(max(STEADY - age, 0), STEADY))
    steady = {save.files for save in scan.checkpoints} if (scan := rescan(folder)) else set()
    return [save for save in new if save.files not in steady]


class Lookout:
    """For the newest save in each series that `earlier` has one of.

    `look` scans the folder. One host's shares lack files, and are whole all the same.
    """

    def __init__(
        self,
        look: Callable[[], RunScan | None],
        earlier: Sequence[Checkpoint],
        quiet: float,
        *,
        of_a_node: bool = False,
    ) -> None:
        self.earlier, self._look, self._quiet = earlier, look, quiet
        self._harmless = {"missing_file"} if of_a_node else set()
        self._counts = {save.series: len(save.files) for save in earlier}  # of files, at most
        self._patience = max(self._quiet, writing_time(sum(map(size_of, earlier))))
        self._last = _keyed(earlier)
        self._rested = dict(self._last)  # each file as it last lay whole
        self._periods: dict[_Key, float] = {}  # between the last two of those
        self._rewrites = Counter[_Key]()
        self._inspected: dict[tuple[FileEntry, ...], Checkpoint] = {}
        self._began, self._longest_rest = time.monotonic(), 0.0

    @property
    def is_restless(self) -> bool:
        """Whether saves came and went while it waited, rather than one being written slowly."""
        return max(self._rewrites.values(), default=0) > _SIGNS_OF_TWO_SAVES

    def rests(self, *, patient: bool) -> Iterator[tuple[RunScan, list[Checkpoint]]]:
        """If `patient`, it waits for one that is being written, and else only for a moment."""
        began = since = self._began = time.monotonic()
        before = first = {save.files for save in self.earlier}
        while True:
            pulse.beat()
            looked_at, scan = time.monotonic(), self._look()
            now = time.monotonic()
            present = list(filter(self._is_wanted, scan.checkpoints if scan else ()))
            saves = self._newest_whole(scan, present) if scan else []
            if (seen := {save.files for save in saves or present}) != before:
                self._longest_rest = max(self._longest_rest, looked_at - since)
                before, since = seen, now
                self._note(saves or present, are_whole=bool(saves))
                limit = self._patience * (1 if self.is_restless else _SLOWEST_WRITER)
                if now - began > (limit if patient else self._quiet):
                    return
            elif scan and saves and seen != first and looked_at - since >= self._rest(scan, saves):
                paths = [file.path for save in saves for file in save.files]
                if not open_for_writing(stamps_of(Path(scan.root), paths)):
                    yield scan, saves
            if looked_at - since > STEADY + (self._patience if patient and seen != first else 0):
                self._rewrites.clear()  # nothing is replacing them
                return
            time.sleep(max(_SHORTEST_REST / 2, now - looked_at, min((now - began) / 200, STEADY)))

    def _is_wanted(self, save: Checkpoint) -> bool:
        return any(
            save.series == each.series
            and (save.name == each.name or last_activity(save) >= last_activity(each))
            for each in self.earlier
        )

    def _note(self, saves: Sequence[Checkpoint], *, are_whole: bool) -> None:
        for save in saves:
            self._counts[save.series] = max(self._counts[save.series], len(save.files))
        for key, file in _keyed(saves).items():
            was, self._last[key] = self._last.get(key, file), file
            self._rewrites[key] += file != was if are_whole else (file.size or 0) < (was.size or 0)

    def _newest_whole(self, scan: RunScan, saves: Sequence[Checkpoint]) -> list[Checkpoint]:
        """One of each series, or none."""
        found: dict[str, Checkpoint] = {}
        for save in sorted(saves, key=last_activity, reverse=True):
            if save.files and not (save.staging or save.series in found):
                if save.files not in self._inspected:
                    self._inspected[save.files] = inspect(scan, save)
                save = self._inspected[save.files]
                is_whole = self._harmless.issuperset(kind for kind, _ in save.problems)
                if is_whole and (save.checkable or save.is_unknown):
                    found[save.series] = save
        return list(found.values()) if len(found) == len(self._counts) else []

    def _rest(self, scan: RunScan, saves: Sequence[Checkpoint]) -> float:
        """Between two of its files a save looks whole too, so it must rest for longer than that.

        A mix of two saves has the training in between as its widest gap. That gap does not count
        once a rest has lasted half of the trainer's period: some files are never written again.
        """
        files = {k: f for k, f in _keyed(saves).items() if f.role not in _WRITTEN_ONCE}
        times = {key: changed_at(scan, [file]) for key, file in files.items()}
        for key, file in files.items():
            if (earlier := self._rested.get(key, file)) != file:
                self._periods[key] = times[key] - changed_at(scan, [earlier])
            self._rested[key] = file
        longest = min(self._patience, max(self._periods.values(), default=2 * self._patience) / 2)
        gap = max((b - a for a, b in pairwise(sorted(times.values()))), default=0)
        lacks_a_file = any(len(save.files) < self._counts[save.series] for save in saves)
        names = {save.name for save in self.earlier}  # under a new name, no file is a leftover
        if lacks_a_file or any(_is_cut(scan, save) for save in saves if save.name in names):
            return self._patience
        if len(files) == 1 and not any(save.is_folder for save in saves):
            return _SHORTEST_REST
        # Nothing shows that a file is yet to come, until a few saves have been watched.
        is_known = time.monotonic() - self._began > 3 * STEADY
        shortest = min(STEADY, self._longest_rest / 2) if is_known else STEADY
        return max(_SHORTEST_REST, shortest, min(2 * gap, longest))


def _keyed(saves: Iterable[Checkpoint]) -> dict[_Key, FileEntry]:
    return {(s.series, file.path.removeprefix(s.name)): file for s in saves for file in s.files}


def _is_cut(scan: RunScan, save: Checkpoint) -> bool:
    """The file that its format writes last is older than its weights."""
    last = [file for file in save.files if file.path == save.written_last]
    weights = (file for file in save.files if file.role == "weights")
    return bool(last) and changed_at(scan, last) < changed_at(scan, weights)
