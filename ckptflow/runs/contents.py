"""Compares files with known versions: the same save, a copy of one, or a mix of two."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from operator import attrgetter
from typing import TYPE_CHECKING

from ckptflow.errors import DamagedObjectError
from ckptflow.formats.common.hints import kind_of
from ckptflow.model.checkpoints import Checkpoint, FileEntry, Problem
from ckptflow.model.versions import CLOCK_SLACK, Version, sizes_and_mtimes
from ckptflow.scan.result import RunScan
from ckptflow.sources.uris import is_uri
from ckptflow.transfer.objects import Content

if TYPE_CHECKING:  # `latest` on a folder alone should not wait for these
    from ckptflow.archive.ledger import Ledger

DATA = ("weights", "optimizer")
_SAMPLES = 16
_SAMPLE_SIZE = 64 << 10
# How far apart a copy or a download can leave one checkpoint's mtimes: seconds, bytes a second.
_COPY_OF_WEIGHTS = (2.0, 20e6)
_COPY_OF_ALL = (60.0, 2e6)
_SAVES_TIMED = 3
_SIBLINGS_COMPARED = 4
_OF_EACH_SAVE = ("weights", "optimizer", "scheduler", "rng", "state")


def holds(scan: RunScan, file: FileEntry, was: FileEntry | None, content: Content | None) -> bool:
    """Whether a file has the content that a manifest records."""
    if file == was:
        return True
    if content is None or file.size != content.size:
        return False
    if scan.digests.get(file) == content.digest:
        return True
    from ckptflow.transfer.hashing import matches

    try:
        return matches(scan.source, scan.locate(file.path), content)
    except OSError:
        return False


def contents_of(row: Version, ledger: Ledger | None) -> dict[str, Content]:
    manifest = ledger.try_manifest(row.id) if ledger else None
    if manifest is None or isinstance(manifest, DamagedObjectError):
        return {}
    return {file.path: stored.content for file, stored in manifest.files}


def is_same_save(scan: RunScan, save: Checkpoint, row: Version, ledger: Ledger | None) -> bool:
    """Whether files were added, removed or edited, but none of the tensors that it had."""
    before = {file.path: file for file in row.checkpoint.files}
    common = [file for file in save.files if file.role in DATA and file.path in before]
    if row.status != "complete" or row.step != save.step:
        return False
    if not any(file.role == "weights" for file in common):
        return False
    contents = contents_of(row, ledger) if row.has_manifest else {}
    for file in sorted(common, key=lambda file: file.size or 0):
        was = before[file.path]
        is_untouched = (file.size, file.mtime_ns) == (was.size, was.mtime_ns)
        if not (holds(scan, file, was, contents.get(file.path)) if contents else is_untouched):
            return False
    # A frozen model that was saved again, with another state, is another save.
    last = next((file for file in save.files if file.path == save.written_last), None)
    rewritten = all(file.mtime_ns != before[file.path].mtime_ns for file in common)
    if last and rewritten and last.path in before:
        return holds(scan, last, before[last.path], contents.get(last.path))
    return True


def find_duplicates(
    scan: RunScan,
    found: Sequence[tuple[str, Checkpoint]],
    known: Mapping[str, Version],
    ledger: Ledger | None,
) -> dict[str, str]:
    """The original of each new version that has one. A copy of a series' last save needs none."""
    on_disk = {version_id: save for version_id, save in found if _is_candidate(save)}
    new = [each for each in on_disk if each not in known or known[each].status != "complete"]
    if not new:
        return {}
    saves = {row.id: row.checkpoint for row in known.values() if row.has_manifest} | on_disk
    passed = _passed_saves(saves)
    originals = {}
    for version_id in new:
        copy = on_disk[version_id]
        for other in reversed(passed.get(copy.step, [])):
            if other in originals or not (pairs := _paired_files(copy, saves[other])):
                continue
            if other in on_disk:
                is_same = all(_look_alike(scan, a, b) for a, b in pairs)
            else:
                contents = contents_of(known[other], ledger)
                is_same = all(holds(scan, a, None, contents.get(b.path)) for a, b in pairs)
            if is_same:
                originals[version_id] = other
                break
    return originals


def _is_candidate(save: Checkpoint) -> bool:
    return not (save.listed or save.problems) and save.step is not None and save.rank is None


def _passed_saves(saves: Mapping[str, Checkpoint]) -> dict[int | None, list[str]]:
    """By step, those of numbered series that have a higher step too."""
    highest: dict[str, int] = {}
    for save in saves.values():
        highest[save.series] = max(highest.get(save.series, 0), save.step or 0)
    passed: dict[int | None, list[str]] = {}
    for version_id, save in saves.items():
        if "{" in save.series and _is_candidate(save) and (save.step or 0) < highest[save.series]:
            passed.setdefault(save.step, []).append(version_id)
    return passed


def _paired_files(a: Checkpoint, b: Checkpoint) -> list[tuple[FileEntry, FileEntry]]:
    """Their tensor files side by side; none unless all have the same sizes."""
    if a.series == b.series:
        return []
    ours, theirs = _tensor_files(a.files), _tensor_files(b.files)
    alike = [file.size for file in ours] == [file.size for file in theirs]
    return list(zip(ours, theirs, strict=True)) if alike else []


def _tensor_files(files: Iterable[FileEntry]) -> list[FileEntry]:
    return sorted((f for f in files if f.role in DATA), key=lambda f: posixpath.basename(f.path))


def _look_alike(scan: RunScan, a: FileEntry, b: FileEntry) -> bool:
    """Samples will do: only the order of two saves of one step depends on it."""

    def sample(file: FileEntry, start: int) -> bytes:
        at = scan.locate(file.path)
        return b"".join(scan.source.read_range(at, start, _SAMPLE_SIZE, _SAMPLE_SIZE))

    size = a.size or 0
    starts = range(0, size, max(_SAMPLE_SIZE, size // _SAMPLES))
    try:
        return all(sample(a, start) == sample(b, start) for start in starts)
    except OSError:
        return False


def torn_overwrite(
    scan: RunScan,
    save: Checkpoint,
    archived: Sequence[Version],
    ledger: Ledger | None,
    now: float,
    *,
    broken: Container[tuple[FileEntry, ...]],
    by_name: Mapping[str, Sequence[Version]],
) -> Problem | None:
    def is_torn(sibling: Checkpoint) -> bool:
        own = [row for row in by_name.get(sibling.name, ()) if row.has_manifest]
        return _against_archived(scan, sibling, own, ledger) is not None

    cause = (
        _against_archived(scan, save, archived, ledger)
        or _old_weights_with_new_state(scan, save, archived, ledger)
        or _by_mtimes(scan, save, now, broken, is_torn)
        or _partly_rewritten(scan, save, by_name, ledger, now)
    )
    return Problem("corrupt", cause) if cause else None


def is_partly_replaced(save: Checkpoint, earlier: Sequence[Version]) -> bool:
    """Objects are replaced whole, so in a bucket nothing else shows a save that is under way."""
    last = _last_whole(earlier)
    before = {f.path: f for f in last.files if f.role in _OF_EACH_SAVE} if last else {}
    return len({file == before[file.path] for file in save.files if file.path in before}) == 2


def left_from_another_step(save: Checkpoint, earlier: Sequence[Version]) -> Problem | None:
    """Uploads end in any order, so the file that tells the step can arrive without the rest."""
    last = _last_whole(earlier)
    if last is None or None in (last.step, save.step) or last.step == save.step:
        return None
    for role in ("weights", "optimizer"):
        # All of them, since a frozen shard or an export may rightly stay as it was.
        files = [f for f in save.files if f.role == role and not f.path.endswith(".json")]
        if files and set(files) <= set(last.files):
            return Problem(
                "corrupt",
                f"{files[0].path} is still that of step {last.step}, while the save says step "
                f"{save.step}: a save over this checkpoint was cut short",
            )
    return None


def _last_whole(earlier: Sequence[Version]) -> Checkpoint | None:
    whole = [row for row in reversed(earlier) if row.status == "complete"]
    return max(whole, key=attrgetter("arrival")).checkpoint if whole else None


def _against_archived(
    scan: RunScan, save: Checkpoint, archived: Sequence[Version], ledger: Ledger | None
) -> str | None:
    last = next((file for file in save.files if file.path == save.written_last), None)
    if last is None:
        return None
    stamp = (last.path, last.size, last.mtime_ns)
    row = next(
        (row for row in reversed(archived) if stamp in sizes_and_mtimes(row.checkpoint)), None
    )
    if row is None or not (contents := contents_of(row, ledger)):
        return None
    before = {file.path: file for file in row.checkpoint.files}
    if not holds(scan, last, before[last.path], contents.get(last.path)):
        return None
    exports = _exports(archived)
    for file in (each for each in save.files if each.path not in exports):
        # After a restore or a chmod, only the times show that it was not written again, alike.
        is_later = file.mtime_ns > last.mtime_ns
        is_later = is_later and not scan.source.changed_before(file.token, last.token)
        left_behind = last == before[last.path] or is_later
        if file.role != "weights" or file.path not in before or not left_behind:
            continue
        if not holds(scan, file, before[file.path], contents.get(file.path)):
            return (
                f"{file.path} changed but {save.written_last}, which is written after it, did not: "
                "a save over this checkpoint was cut short"
            )
    return None


def _old_weights_with_new_state(
    scan: RunScan, save: Checkpoint, archived: Sequence[Version], ledger: Ledger | None
) -> str | None:
    """The weights of an archived version were put back under a trainer that then wrote the rest."""
    weights = {(f.path, f.size, f.mtime_ns) for f in save.files if f.role == "weights"}
    row = next(
        (row for row in archived[::-1] if weights <= {*sizes_and_mtimes(row.checkpoint)}), None
    )
    if not weights or row is None:
        return None
    before = {file.path: file for file in row.checkpoint.files}
    rewritten = [
        f for f in save.files if f.path in before and f.mtime_ns != before[f.path].mtime_ns
    ]
    if save.written_last not in (None, *(file.path for file in rewritten)):
        return None
    optimizers = [file for file in rewritten if file.role == "optimizer"]
    contents = contents_of(row, ledger) if optimizers else {}

    def is_same(file: FileEntry) -> bool:
        return holds(scan, file, before[file.path], contents.get(file.path))

    new = next((file for file in optimizers if file.path in contents and not is_same(file)), None)
    # In a bucket, two writes within a second have one time.
    to_compare = (file for file in save.files if file.role == "weights" and is_uri(scan.root))
    if new and all(map(is_same, to_compare)):
        return f"{new.path} was written again but the weights were not: they are of two saves"
    return None


def _partly_rewritten(
    scan: RunScan,
    save: Checkpoint,
    by_name: Mapping[str, Sequence[Version]],
    ledger: Ledger | None,
    now: float,
) -> str | None:
    """Some of its state files are new, while others that used to change with them are not."""
    # Ranks that each save over a file of their own are judged together.
    ranks = scan.checkpoints if save.rank is not None and "{" not in save.series else ()
    parts = [save, *(s for s in ranks if s.family == save.family and s.name != save.name)]
    files = [f for part in parts for f in part.files if _is_state(f)]
    if len(files) < 2:
        return None
    rows = [row for part in parts for row in by_name.get(part.name, ())]
    if any(row.status == "complete" for row in rows):
        new, stale = _left_behind(scan, save, files, rows, ledger)
        remedy = "If the trainer no longer writes it, delete it"
    else:
        new, stale = _long_before_the_rest(scan, save, files, now)
        remedy = "If it was only copied slowly, touch it"
    if not (new and (old := next(stale, None))) or _is_meant(old, new, rows):
        return None
    return f"{new.path} was written again but {old.path} was not: they are of two saves. {remedy}"


def _left_behind(
    scan: RunScan,
    save: Checkpoint,
    files: list[FileEntry],
    rows: Iterable[Version],
    ledger: Ledger | None,
) -> tuple[FileEntry | None, Iterator[FileEntry]]:
    """A file that changed since the last whole version, and those that should have too."""
    whole = {v.id: v for v in sorted(rows, key=attrgetter("arrival")) if v.status == "complete"}
    contents = cache(lambda version: contents_of(whole[version], ledger))
    history: dict[str, list[tuple[FileEntry, str]]] = {}
    for row in whole.values():
        for file in row.checkpoint.files:
            history.setdefault(file.path, []).append((file, row.id))
    in_bucket = is_uri(scan.root)

    def stamp(file: FileEntry) -> object:
        """A restore gives a file another token. In a bucket, times are whole seconds."""
        return file if in_bucket else (file.size, file.mtime_ns)

    def is_as_before(file: FileEntry) -> bool:
        was, version = history[file.path][-1]
        content = contents(version).get(file.path)
        return holds(scan, file, was, content) if content else stamp(file) == stamp(was)

    def used_to_change(file: FileEntry, new: FileEntry) -> bool:
        own, its = ([was for was, _ in history[each.path][-2:]] for each in (file, new))
        to_old, to_new = (abs(file.mtime_ns - each.mtime_ns) for each in (its[-1], new))
        if to_old > to_new + 2e9 * in_bucket:
            return False  # it came with the new one, and was only seen first
        if len(own) > 1 and stamp(its[0]) != stamp(its[-1]):
            return stamp(own[0]) != stamp(own[1])
        return _go_together(file, new)

    known = {file for file in files if file.path in history}
    kept = {file for file in known if stamp(file) == stamp(history[file.path][-1][0])}
    touched = (file for file in save.files if kept and file in known and file not in kept)
    exports = _exports([*whole.values()]) if kept != known else ()
    new = next((f for f in touched if f.path not in exports and not is_as_before(f)), None)
    return new, (f for f in sorted(kept) if new and used_to_change(f, new) and is_as_before(f))


def _is_state(file: FileEntry) -> bool:
    return file.role in DATA and not file.path.endswith(".json")


def _go_together(old: FileEntry, new: FileEntry) -> bool:
    """Where no history tells: a frozen model may stay as it is, but no rank and no optimizer."""
    return old.role == "optimizer" or kind_of(old.path) == kind_of(new.path)


def _long_before_the_rest(
    scan: RunScan, save: Checkpoint, files: list[FileEntry], now: float
) -> tuple[FileEntry | None, Iterator[FileEntry]]:
    """At first sight, of a name that is saved over: a new file, and those that it left behind."""
    own = [file for file in save.files if _is_state(file) and file.role == "weights"]
    if "{" in save.series or save.written_last or not own:
        return None, iter(())
    new, (seconds, speed) = max(own, key=attrgetter("mtime_ns")), _COPY_OF_ALL
    limit = new.mtime_ns - (10 * seconds + sum(file.size or 0 for file in files) / speed) * 1e9
    # Numbered saves are not saved over, so theirs shows how slowly the folder was copied.
    numbered = [each for each in scan.checkpoints if "{" in each.series][-_SAVES_TIMED:]
    times = ([file.mtime_ns for file in each.files] or [0] for each in numbered)
    limit -= min((max(each) - min(each) for each in times), default=0)
    # An export that was added later leaves the save's own weights behind too.
    is_added = any(file.mtime_ns < limit and not _go_together(file, new) for file in own)
    old = (file for file in files if file.mtime_ns < limit and _go_together(file, new))
    return new, iter(()) if is_added or new.mtime_ns > (now + CLOCK_SLACK) * 1e9 else old


def _is_meant(old: FileEntry, new: FileEntry, rows: Iterable[Version]) -> bool:
    """From the second such save on, the trainer has stopped writing that file."""
    for row in rows:
        if row.status == "broken" or (row.status == "writing" and row.checkpoint.checkable):
            files = {file.path: file for file in row.checkpoint.files}
            was = files.get(new.path, new)
            # A smaller one was still being written, or was cut short.
            is_another = was.mtime_ns != new.mtime_ns and (was.size or 0) >= (new.size or 0)
            if is_another and files.get(old.path, old)[:4] == old[:4]:
                return True
    return False


def _by_mtimes(
    scan: RunScan,
    save: Checkpoint,
    now: float,
    broken: Container[tuple[FileEntry, ...]],
    is_torn: Callable[[Checkpoint], bool],
) -> str | None:
    """With nothing archived to compare, mtimes tell, unless a copy may have left them so."""
    in_bucket = is_uri(scan.root)
    late = _late_weights(save, now, in_bucket)
    if late is None:
        return None
    old = [file for file in save.files if file.mtime_ns < late.mtime_ns and file.role != "other"]
    siblings = [each for each in scan.checkpoints if each.series == save.series and not each.listed]
    siblings = [each for each in siblings if each.name != save.name and not each.problems]
    siblings = [each for each in siblings if each.files not in broken][-_SIBLINGS_COMPARED:]
    siblings = [each for each in siblings if not is_torn(each)]
    # A sibling whose late weights have another size was cut short itself.
    others = (_late_weights(each, now, in_bucket) for each in siblings)
    alike = sum(file is not None and file.size == late.size for file in others)
    if save.files not in broken and (2 * alike > len(siblings) or (len(old) < 2 and not siblings)):
        return None
    stale = save.written_last or next(file.path for file in old if file.role == "optimizer")
    remedy = f"upload {stale} again" if in_bucket else f"touch {stale}"
    return (
        f"{late.path} is much newer than {stale}: a save over this checkpoint was cut short. "
        f"If it was only copied slowly, {remedy}"
    )


def _late_weights(save: Checkpoint, now: float, in_bucket: bool) -> FileEntry | None:
    """The first of the save's own weights that were written long after the rest of it."""
    files = sorted((f for f in save.files if f.role != "other"), key=attrgetter("mtime_ns"))
    if not (state := sorted(_state_of(save), key=attrgetter("mtime_ns"))):
        return None
    # A time in the future is a wrong clock's, and says nothing.
    late = [f for f in files if state[-1].mtime_ns < f.mtime_ns <= (now + CLOCK_SLACK) * 1e9]
    old = [file for file in files if file.mtime_ns <= state[-1].mtime_ns]
    own = _own_weights(late, old)
    if not own:
        return None
    before = [file.mtime_ns for file in files if file.mtime_ns < own[0].mtime_ns]
    has_old_optimizer = any(file.role == "optimizer" for file in old)
    # Uploads end in any order, whichever file the trainer wrote last.
    is_ordered = has_old_optimizer and save.written_last and not in_bucket
    seconds, speed = _COPY_OF_WEIGHTS if is_ordered else _COPY_OF_ALL
    gaps = sorted((b - a) / 1e9 for a, b in pairwise([*before, own[0].mtime_ns]))
    gap = (own[0].mtime_ns - state[-1].mtime_ns) / 1e9
    # A slow copy leaves gaps between all its files; a second save leaves one.
    stands_out = len(gaps) < 2 or gaps[-1] > 4 * gaps[-2]
    return own[0] if stands_out and gap > seconds + sum(f.size or 0 for f in late) / speed else None


def _exports(versions: Sequence[Version]) -> set[str]:
    """Weights of another kind that have been added to a save after its state was written."""
    found = set()
    for save in (row.checkpoint for row in versions[-_SIBLINGS_COMPARED:]):
        whole_at = max((file.mtime_ns for file in _state_of(save)), default=math.inf)
        weights = [file for file in save.files if file.role == "weights"]
        own = [file for file in weights if file.mtime_ns <= whole_at]
        found |= {f.path for f in weights if f not in own and not _own_weights([f], own)}
    return found


def _state_of(save: Checkpoint) -> list[FileEntry]:
    last = [file for file in save.files if file.path == save.written_last]
    return last or [file for file in save.files if file.role == "optimizer"]


def _own_weights(late: list[FileEntry], old: list[FileEntry]) -> list[FileEntry]:
    """Not an export, which lies beside a whole set of older weights."""

    def kind(file: FileEntry) -> str | None:
        is_data = file.role == "weights" and not file.path.endswith(".json")
        return re.sub(r"[0-9a-f]{32}|\d+", "", file.path) if is_data else None

    older = set(filter(None, map(kind, old)))
    return [file for file in late if kind(file) and (not older or kind(file) in older)]
