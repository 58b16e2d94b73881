"""Whole by comparison: a save that lacks a part which the saves before it had is not whole.

It catches what no format's rules can: a critic that was never written, or a missing marker.
"""

import math
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache

from ckptflow.formats import guessed
from ckptflow.formats.common.damage import missing
from ckptflow.formats.common.hints import is_marker, is_no_state, says_result
from ckptflow.formats.common.loose_files import is_data_name
from ckptflow.formats.common.names import words_of
from ckptflow.lineage.times import progress_of, size_of
from ckptflow.model.checkpoints import FINAL_MODEL, OWN_PREFIX, Checkpoint, FileEntry, Problem
from ckptflow.model.versions import Version

_SAVES_COMPARED = 3
# What comes later than this after the first weights was added to a save: seconds, bytes a second.
_SLOWEST_SAVE = (600.0, 10e6)
_HASH = r"[0-9a-f]{32}"
_SHARDED = rf"[-_]\d+-of-\d+|(?<=__)\d+_\d+(?=\.distcp)|{_HASH}"
_OF_A_RANK = r"(?i)(?:rank|shard|worker|process)[-_]?\d(?!.*\.(?:log|txt|out|err)$)"

# A kind of file: its path without numbers, and what it is for.
_Part = tuple[str, str]


def compared(
    found: Sequence[tuple[str, Checkpoint]], known: Iterable[Version], *, in_bucket: bool = False
) -> list[tuple[str, Checkpoint]]:
    """The saves on a disk, by version. What is archived was judged before, and stays as it is."""
    rows = [row for row in known if row.status == "complete"]
    # Format 1 holds saves that were never compared.
    archived = {row.id for row in rows if row.has_manifest and row.arrival}
    uncompared = {row.id for row in rows if row.has_manifest} - archived
    # What was taken out of a save says nothing of what the trainer writes.
    slimmed = {row.id for row in rows if row.slimming}
    archived |= slimmed
    fresh = {s.series for each, s in found if each not in archived and _is_comparable(s)}
    if not fresh:
        return list(found)
    series: dict[str, dict[object, Checkpoint]] = {name: {} for name in fresh}
    for each, save in [*((row.id, row.checkpoint) for row in rows), *found]:
        if save.series in fresh and each not in slimmed and _is_comparable(save):
            other = series[save.series].get(_identity(save))
            if other is None or len(save.files) >= len(other.files):
                series[save.series][_identity(save)] = save  # the fullest version speaks for it
    ordered = {name: _in_order(saves.values()) for name, saves in series.items()}
    places = {(name, _identity(s)): i for name in ordered for i, s in enumerate(ordered[name])}

    others = [*(r.checkpoint for r in rows), *dict(found).values()]
    full = {(s.format, s.step) for s in others if s.resumable}
    checked = {_like(s): s.name for s in others if _is_of_a_known_kind(s)}

    def judge(version_id: str, save: Checkpoint) -> Checkpoint:
        if save.format == guessed.NAME and not save.checkable and _like(save) in checked:
            cause = f"not a checkpoint of a known kind, while {checked[_like(save)]} was one"
            return save._replace(problems=(Problem("corrupt", f"{save.name}: {cause}"),))
        # A `best` file that shows no optimizer, beside a save of its step that does, is an export.
        if save.resumable is None and "best" in save.name and (save.format, save.step) in full:
            save = save._replace(resumable=False if save.step is not None else None)
        index, saves = places[save.series, _identity(save)], ordered[save.series]
        before = saves[max(0, index - _SAVES_COMPARED) : index]
        after = saves[index + 1 : index + 1 + _SAVES_COMPARED]
        result = judged(save, before, after, in_bucket=in_bucket)
        is_kept = result.problems and version_id in uncompared
        return save._replace(resumable=False) if is_kept else result

    return [
        (each, save if each in archived or not _is_comparable(save) else judge(each, save))
        for each, save in found
    ]


def judged(
    save: Checkpoint,
    before: Sequence[Checkpoint],
    after: Sequence[Checkpoint] = (),
    *,
    in_bucket: bool = False,
) -> Checkpoint:
    """`save` given its neighbours in order. From the second such save on, a change is meant."""
    if not before or (len(save.files) == 1 and all(len(each.files) == 1 for each in before)):
        return save
    has, had = _parts(save, late=True), [_parts(each, in_bucket=in_bucket) for each in before]
    usual = had[0]
    for each in had[1:]:
        usual &= each
    if len({each.world_size for each in [*before, save]}) > 1:
        usual = Counter(usual.keys())
    # A part under a new name, as with safetensors in place of .bin, takes the old one's place.
    renamed = {purpose for _, purpose in has.keys() - _parts(before[-1], late=True).keys()}
    lacking = {part for part in usual - has if part[1] not in renamed}
    if after:
        lacking &= {part for each in after for part in _parts(each, late=True) - has}
    if all(purpose == "state" for _, purpose in lacking):
        if lacking:
            return save._replace(resumable=False)
        if not (names := _lacking_markers(save, before, after)):
            return save
    else:
        names = _names(before[-1], save, lacking)
    cause = f"{before[-1].name} and the saves before it have it, so this one did not finish"
    return save._replace(problems=(missing(names, cause),))


def _lacking_markers(
    save: Checkpoint, before: Sequence[Checkpoint], after: Sequence[Checkpoint]
) -> list[str]:
    """What the earlier saves always wrote last says that a save is finished, whatever its name."""

    def kinds(each: Checkpoint) -> set[str]:
        return {_kind(_within(each, file)) for file in each.files}

    if _has_own_sign(save):
        return []
    last = [_written_last(each) for each in before]
    lacking = set(last[-1]).intersection(*last) - kinds(save)
    if after:
        lacking &= set().union(*map(kinds, after))
    return sorted(last[-1][kind] for kind in lacking)


def _written_last(save: Checkpoint) -> dict[str, str]:
    """By kind. Logs and results tell nothing, nor does a copying agent's note beside each file."""
    paths, files = {file.path for file in save.files}, []
    for file in _in_time(save):
        path, is_a_note = _within(save, file), file.path.rpartition(".")[0] in paths
        if not (path and (is_a_note or is_no_state(path.rpartition("/")[2]) or says_result(path))):
            files.append(file)
    times = [file.mtime_ns for file in files] or [0]
    first, end = min(times), max(times)
    last = (file for file in files if first < end == file.mtime_ns and file.role != "weights")
    return {_kind(path): path for path in (_within(save, file) for file in last)}


def _has_own_sign(save: Checkpoint) -> bool:
    """A format that knows when a save is finished needs no other witness."""
    return save.written_last is not None or save.recorded_at is not None


def fuller_layouts(series: Sequence[Version]) -> Iterator[tuple[Version, list[str]]]:
    """The saves that have more ranks or parts than any later one, and the files that show it."""
    later: dict[str, list[str]] = {}  # the most that any later save has for each purpose
    for index, version in enumerate(reversed([v for v in series if _is_comparable(v.checkpoint)])):
        own: dict[str, list[str]] = {}
        for path, purpose in _counted(version.checkpoint, late=not index):
            own.setdefault(purpose, []).append(path)
        # By number, since files may have new names in each save.
        more = {key: paths for key, paths in own.items() if len(paths) > len(later.get(key, ()))}
        if more and index:
            yield version, [p for key in more for p in sorted({*more[key]} - {*later.get(key, ())})]
        later |= more


def _counted(save: Checkpoint, *, late: bool) -> Iterator[tuple[str, str]]:
    # Other ranks may end after the one that writes the last file, as uploads do.
    for file in save.files if late else _in_time(save, in_bucket=True):
        path, purpose = _within(save, file), _purpose(save, file)
        if purpose is None and file.role != "weights" and re.search(_OF_A_RANK, path):
            yield path, "rank"
        elif purpose in ("weights", "state") and not re.search(_HASH, path):
            yield path, purpose


def _is_comparable(save: Checkpoint) -> bool:
    is_odd = save.name == FINAL_MODEL or save.is_unknown
    return bool(save.files) and not (save.listed or save.problems or is_odd)


def _is_of_a_known_kind(save: Checkpoint) -> bool:
    return save.checkable and save.format != guessed.NAME and _is_comparable(save)


def _like(save: Checkpoint) -> str:
    """The saves that should be of the same kind."""
    return save.series if save.is_folder else save.name.rpartition(".")[2]


def _began(save: Checkpoint) -> int:
    weights = [file.mtime_ns for file in save.files if file.role == "weights"]
    return min(weights or [file.mtime_ns for file in save.files])


def _identity(save: Checkpoint) -> tuple[str, int]:
    return save.name, _began(save) if save.step is None else save.step


def _in_order(saves: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Files are looked at only where steps do not decide: a long history's are not in memory."""
    by_step: dict[tuple[float, int], list[Checkpoint]] = {}
    for save in saves:
        by_step.setdefault((progress_of(save)[0], save.step or 0), []).append(save)
    for alike in (each for each in by_step.values() if len(each) > 1):
        alike.sort(key=lambda save: (_began(save), save.name))
    return [save for step in sorted(by_step) for save in by_step[step]]


def _purpose(save: Checkpoint, file: FileEntry) -> str | None:
    """None for side files, which may come and go."""
    name = file.path.rpartition("/")[2]
    if file.role == "weights":
        is_index = name.endswith(".json") and name != "zarr.json"
        return None if is_index or _is_a_by_product(_within(save, file)) else "weights"
    if file.role in ("optimizer", "scheduler"):
        return "state"
    if not (save.is_folder or file.path.startswith(f"{save.name}/")):
        is_mark = name.startswith(f"{save.name}.") and is_marker(name.rpartition(".")[2])
        return "state" if file.role == "state" else "marker" if is_mark else None
    return "marker" if is_marker(name) and not _has_own_sign(save) else None


@lru_cache(maxsize=8192)
def _is_a_by_product(path: str) -> bool:
    """Predictions and the like share their suffixes with weights."""
    words = words_of(path)
    is_output = is_data_name(path) and not words & {"shard", "replay", "embeddings", "state"}
    return is_output or bool(words & {"eval", "best", "metrics", "outputs", "debug", "export"})


@lru_cache(maxsize=8192)
def _kind(path: str) -> str:
    return re.sub(r"\d+(?:\.\d+)*", "0", re.sub(_SHARDED, "", path))


def _within(save: Checkpoint, file: FileEntry) -> str:
    """A save of loose files is known by its first, whose name may hold a score or an id."""
    return "" if file.path == save.name else file.path.removeprefix(f"{save.name}/")


def _in_time(save: Checkpoint, *, in_bucket: bool = False) -> list[FileEntry]:
    """Without exports and whatever else was added after the save, or lay there before it."""
    seconds, speed = _SLOWEST_SAVE
    last = next((file.mtime_ns for file in save.files if file.path == save.written_last), None)
    longest = (seconds + size_of(save) / speed) * 1e9
    slowest = _began(save) + longest
    # Uploads end in any order, and the small file that the trainer wrote last is often the first.
    end = max(last or 0, slowest) if in_bucket else last or slowest
    files = (f for f in save.files if OWN_PREFIX not in f.path)  # nor one host's own copies
    return [file for file in files if (last or -math.inf) - longest <= file.mtime_ns <= end]


def _parts(save: Checkpoint, *, late: bool = False, in_bucket: bool = False) -> Counter[_Part]:
    parts: Counter[_Part] = Counter()
    for file in save.files if late else _in_time(save, in_bucket=in_bucket):
        if purpose := _purpose(save, file):
            path = _within(save, file)
            is_counted = not re.search(_SHARDED, path)  # those have an index to count them
            parts[_kind(path), purpose] = parts[_kind(path), purpose] * is_counted + 1
    return parts


def _names(earlier: Checkpoint, save: Checkpoint, lacking: Container[_Part]) -> list[str]:
    own = {_within(save, file) for file in save.files}
    paths = ((_within(earlier, file), _purpose(earlier, file)) for file in earlier.files)
    return [
        path for path, purpose in paths if (_kind(path), purpose) in lacking and path not in own
    ]
