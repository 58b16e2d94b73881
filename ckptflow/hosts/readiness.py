"""Which of a share's files are of its save, when they were written, and whether they are ready."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptflow.archive.claims import files_stamp
from ckptflow.archive.layout import short_hash
from ckptflow.formats.sharing import is_private, uncounted
from ckptflow.lineage.times import quiet_for
from ckptflow.model.checkpoints import FileEntry
from ckptflow.runs.identify import has_rested
from ckptflow.runs.resting import changed_at
from ckptflow.runs.share_view import stamp, stamps_in
from ckptflow.runs.shares import Share
from ckptflow.runs.state import RunState
from ckptflow.scan.inspection import inspect
from ckptflow.sources.base import status_at
from ckptflow.sources.held import is_copied
from ckptflow.sources.locations import LOCAL
from ckptflow.workdir.moving import units
from ckptflow.workdir.writers import open_for_writing, stamps_of

_VERSIONS_COMPARED = 4


class Outgoing(NamedTuple):
    share: Share
    written_at: float  # by times that no program can set
    left_out: tuple[str, ...] = ()
    extends: str | None = None  # a version that has some of its files as they are, and lacks others
    is_mixed: bool = False

    @property
    def stamp(self) -> str:
        return short_hash(*map(files_stamp, self.share.checkpoints))


def outgoing(state: RunState, share: Share, restarts: Sequence[float]) -> Outgoing:
    """Without what an earlier try or `resume` has left among its files."""
    scan, node = state.run.scan, state.run.node
    assert node
    names = {save.name for save in share.checkpoints}
    rows = [v for v in state.history.versions if v.name in names and v.has_manifest]
    sent = {v.id: stamps_in(v) for v in rows[-_VERSIONS_COMPARED * len(names) :]}
    known, last = set().union(*sent.values()), changed_at(scan, share.tensors)
    since = max((at for at in restarts if at <= last), default=0)
    state_files = [
        file for file in share.files if file.role not in ("other", "config", "tokenizer")
    ]
    old = [f for f in state_files if stamp(f) in known or changed_at(scan, [f]) < since]
    new, paths = [file for file in share.tensors if file not in old], {each[0] for each in known}
    extended = next((v for v in sent if any(stamp(file) in sent[v] for file in old)), None)
    if extended and not any(file.path in paths for file in new):
        return Outgoing(share, _first_change(state, share.tensors), extends=extended)
    left_out = {file.path for file in old if node.number or is_private(file.path)}
    is_mixed = any(f.path not in left_out and f.role in ("weights", "optimizer") for f in old)
    written_at = _first_change(state, new or share.tensors)
    return Outgoing(share.without(left_out), written_at, tuple(sorted(left_out)), None, is_mixed)


def _first_change(state: RunState, files: Sequence[FileEntry]) -> float:
    return min(changed_at(state.run.scan, [file]) for file in files)


def current_until(state: RunState, sent: Outgoing, restarts: Iterable[float]) -> float:
    """Until when it is known to have been this host's last word on its save."""
    ends = [state.run.workspace.now(), *(at for at in restarts if at > sent.written_at)]
    for file in sent.share.tensors:
        now = status_at(LOCAL, state.run.scan.locate(file.path))
        if now and (now.size, now.mtime_ns) != (file.size, file.mtime_ns):
            ends.append(LOCAL.changed_at(now.token) or 0)
    return min(ends)


def obstacle(state: RunState, sent: Outgoing, mates: int) -> str | None:
    """That files are missing is for the union of the parts to show, unless all hosts save here."""
    scan, share, settings, now = state.run.scan, sent.share, state.run.settings, time.time()
    is_all, quiet = state.run.node and mates == state.run.node.total, settings.timers.quiet
    if sent.is_mixed:
        return "it holds files of two saves"
    for save in (inspect(scan, each) for each in share.checkpoints):
        if damage := [text for kind, text in save.problems if is_all or kind != "missing_file"]:
            return "; ".join(damage)
        if not (save.checkable or has_rested(scan, save, now, quiet)):
            return "it changed too recently"
    counts = uncounted(file.path for file in share.files if file.role != "other").values()
    rest = min(quiet_for(save, now, now) for save in share.checkpoints)
    if_uneven = max(settings.settle, settings.timers.lease / 2)
    if mates > 1 and counts and rest < (if_uneven if max(counts) % mates else quiet):
        return "another host may still be writing its ranks"
    if is_copied(scan.source, share.files):
        return None
    paths = [unit for save in share.checkpoints for unit in units(save)]
    return open_for_writing(stamps_of(Path(scan.root), paths))
