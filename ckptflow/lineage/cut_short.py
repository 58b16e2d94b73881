"""Whether a save that cannot be checked was cut short, by how it differs from those before it."""

from collections.abc import Sequence
from itertools import pairwise
from posixpath import basename

from ckptflow.formats.common.hints import is_unfinished_sign, kind_of
from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.history import History
from ckptflow.model.versions import Version

_COMPARED = 3
_DYING = 5.0  # seconds between a job's last write and the notice of its end
_VARIES_BY = 0.9  # a file whose size is not fixed may shrink so much from one save to the next


def sign_of_a_cut(last: Version, earlier: Sequence[Version], history: History) -> str | None:
    """A file is shorter than it has been, or lags behind those that it was always written with."""
    if not earlier or _was_outlived(last, history):
        return None
    now, before = state_in(last), [state_in(row) for row in earlier[-_COMPARED:]]
    if signs := [k for k in now.keys() - before[-1].keys() if is_unfinished_sign(basename(k))]:
        return f"{now[min(signs)].path} marks it as being written"
    usual = sorted(set(now).intersection(*before))
    for key in usual:
        sizes = {files[key].size or 0 for files in before}
        is_fixed = len(sizes) == 1 < len(before)
        if (now[key].size or 0) < min(sizes) * (1 if is_fixed else _VARIES_BY):
            return f"{now[key].path} is shorter than in the saves before, as after a kill"
    steps, usual = [*pairwise(before)], [key for key in usual if "best" not in key.lower()]
    always = [k for k in usual if steps and all(a[k].mtime_ns != b[k].mtime_ns for a, b in steps)]
    left = [key for key in always if now[key].mtime_ns == before[-1][key].mtime_ns]
    if 0 < len(left) < len(always):
        return f"{now[left[0]].path} was not written again with the other files, as after a kill"
    return None


def state_in(row: Version) -> dict[str, FileEntry]:
    """Its files, text aside, by names that are the same in each save of the series."""

    def key(path: str) -> str:
        return path if row.is_unknown or "{" not in row.series else _unnumbered(path, row.name)

    files = row.checkpoint.files
    is_text = all(file.role == "other" for file in files)
    return {key(f.path): f for f in files if is_text or f.role != "other" or not f.size}


def _unnumbered(path: str, name: str) -> str:
    return path.removeprefix(name) if path.startswith(name) else kind_of(path)


def _was_outlived(row: Version, history: History) -> bool:
    """Whether its job is known to have finished writing it."""
    start = next(each for each in history.starts if each.id == row.start)
    if (history.finished_at or 0) >= row.source_time:
        return True
    if start.end and start.end.by != "vanished":
        return start.end.by == "finished" or start.end.at > row.source_time + _DYING
    return start.lease is not None and row.stored
