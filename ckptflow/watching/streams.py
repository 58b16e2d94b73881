"""Tells which unknown files only grow and never rest, as a simulation's output does.

While the job runs they are left out, or no state of the other files would ever be at rest.
"""

import math
import time
from typing import NamedTuple

from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.runs.identify import has_rested
from ckptflow.scan.result import RunScan


class _Growth(NamedTuple):
    file: FileEntry
    since: float  # infinite for one that is being written anew


class Streams:
    """Of one run."""

    def __init__(self) -> None:
        self._growing: dict[str, _Growth] = {}
        self.paths: set[str] = set()

    def taken_out_of(self, scan: RunScan, save: Checkpoint, quiet: float) -> Checkpoint:
        now, before, self._growing = time.time(), self._growing, {}
        for file in save.files:
            was, since = before.get(file.path, _Growth(file, now))
            if has_rested(scan, Checkpoint("", "", "", files=(file,)), now, quiet):
                since = now
            elif file != was and (file.size or 0) <= (was.size or 0):
                since = math.inf
            self._growing[file.path] = _Growth(file, since)
        # One large file that takes long to write is none, unless others were saved meanwhile.
        old = {
            path: each.since for path, each in self._growing.items() if each.since < now - 2 * quiet
        }
        saved_at = max((f.mtime_ns / 1e9 for f in save.files if f.path not in old), default=0)
        self.paths = {path for path, since in old.items() if since < saved_at}
        return save._replace(files=tuple(f for f in save.files if f.path not in self.paths))
