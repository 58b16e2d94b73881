"""Tells which version each save on disk is, reading as little of it as possible."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ckptflow.archive.layout import short_hash
from ckptflow.formats.common.names import group_by
from ckptflow.formats.sharing import lacking_other_hosts
from ckptflow.lineage.comparison import compared
from ckptflow.lineage.folders import is_same_directory, recency, telling_versions
from ckptflow.lineage.times import quiet_for, rest_needed
from ckptflow.model.checkpoints import Checkpoint, FileEntry, FolderId
from ckptflow.model.history import DiskView, FolderReport, RollbackNote
from ckptflow.model.nodes import hosts_and_ranks
from ckptflow.model.starts import Start
from ckptflow.model.versions import Place, Version, sizes_and_mtimes
from ckptflow.runs.contents import (
    contents_of,
    find_duplicates,
    holds,
    is_partly_replaced,
    is_same_save,
    left_from_another_step,
    torn_overwrite,
)
from ckptflow.scan.inspection import inspect, looked_at_again
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import kind_at
from ckptflow.sources.uris import is_uri
from ckptflow.workdir.names import ROLLBACK_FILE
from ckptflow.workdir.writers import open_for_writing, stamps_of

if TYPE_CHECKING:  # `latest` on a folder alone should not wait for these
    from ckptflow.archive.ledger import Ledger

_VERSIONS_COMPARED = 4  # a name such as last.ckpt can have thousands
_OF_A_STEP_COMPARED = 16
_WHILE_OPEN = 10  # times the usual rest, for a file that is held open, as one that is mapped is


class _Look(NamedTuple):
    """What every save of one scan is identified with."""

    scan: RunScan
    now: float
    ledger: Ledger | None
    reserved: Collection[str]  # ids that another process is at work on
    deep: bool
    strangers: Collection[str]  # the writers that are other directories than this
    broken: Collection[tuple[FileEntry, ...]]  # the files of saves that were found broken
    in_place: bool
    by_name: Mapping[str, Sequence[Version]]
    passed: Collection[str]  # out of the job's sight, and ahead of the save that it was given


def view_disk(
    scan: RunScan,
    host: str,
    now: float,
    rows: Iterable[Version] = (),
    ledger: Ledger | None = None,
    *,
    reports: Sequence[FolderReport] = (),
    reserved: Collection[str] = (),
    deep: bool = False,
    in_place: bool = False,
    aside: Mapping[str, Checkpoint] | None = None,
    starts: Sequence[Start] = (),
    quiet: float = math.inf,
) -> DiskView:
    place, folder_id = Place(host, scan.root), folder_id_of(scan)
    own = {
        report.writer
        for report in reports
        if not (folder_id and report.folder_id)
        or is_same_directory(report.folder_id, folder_id, report.place.host == host)
    }
    known = {row.id: row for row in rows}
    strangers = {row.writer for row in known.values()} - own - {""} if reports else set()
    broken = {row.checkpoint.files for row in known.values() if row.status == "broken"}
    by_name = _by_name(known.values())
    reported = {v for each in reports if each.place == place for v in each.versions}
    passed = _passed_by(starts, place, known.values()) - reported.difference(aside or ())
    look = _Look(scan, now, ledger, reserved, deep, strangers, broken, in_place, by_name, passed)
    saves = []
    amended: dict[str, str] = {}
    for save in scan.checkpoints:
        earlier = by_name.get(save.name, [])
        if save.listed:
            saves.append((_listed_version(save, earlier), _storable(save)))
        else:
            version_id, save, first = _identify(look, save, earlier)
            saves.append((version_id, save))
            amended |= {version_id: first.id} if first else {}
    if (size := hosts_and_ranks(os.environ))[0] > 1:
        steps = group_by(scan.checkpoints, lambda save: save.step)
        saves = [
            (
                v,
                s
                if v in known and known[v].has_manifest
                else lacking_other_hosts(s, steps.get(s.step, [s]), *size),
            )
            for v, s in saves
        ]
    ids, names = (dict(saves), {save.name for save in scan.checkpoints}) if aside else ((), ())
    others = [each for each in (aside or {}).items() if each[0] not in ids]
    judged = compared([*saves, *others], known.values(), in_bucket=is_uri(scan.root))
    saves, others = judged[: len(saves)], judged[len(saves) :]
    others = [(each, save) for each, save in others if not (save.problems and save.name in names)]
    copies = {(row.id, row.place.path) for row in known.values() if row.on_disk}
    copies |= {(each, r.place.path) for r in reports for each in r.versions & known.keys()}
    return DiskView(
        place=place,
        checkpoints=[*saves, *others] if others else saves,
        aside=frozenset(each for each, _ in others),
        rested=frozenset(
            each
            for each, save in saves
            if not (save.checkable or save.problems) and has_rested(scan, save, now, quiet)
        ),
        pointers=scan.pointers,
        pointed_at=scan.pointed_at,
        linked=scan.linked,
        problems=scan.problems,
        only=scan.only,
        elsewhere=frozenset(
            each for each, path in copies if path != scan.root and _is_in(scan, path, known[each])
        ),
        amended=amended,
        duplicates=find_duplicates(scan, saves, known, ledger),
        folder_id=folder_id,
        rollback=read_rollback(scan),
    )


def has_rested(scan: RunScan, save: Checkpoint, now: float, quiet: float) -> bool:
    """For one that cannot be checked. A bucket shows no writer, so there it takes `settle`."""
    if is_uri(scan.root) or (rest := quiet_for(save, now, now)) < rest_needed(save, quiet):
        return False
    paths = [file.path for file in save.files]
    return rest >= _WHILE_OPEN * quiet or not open_for_writing(stamps_of(Path(scan.root), paths))


def _passed_by(starts: Iterable[Start], place: Place, rows: Iterable[Version]) -> set[str]:
    """Only under `exec`. At other times, a person may as well have copied such a save back."""
    launches = (start for start in starts if start.is_launch and start.place == place)
    launch = max(launches, key=lambda start: start.order, default=None)
    is_at_work = launch and launch.by == "exec" and (not launch.end or launch.end.is_presumed)
    if not (launch and is_at_work and launch.parent) or (step := launch.parent.step) is None:
        return set()
    later = (v for v in rows if v.arrival <= launch.seen and (v.step or 0) > step)
    return {row.id for row in later if not row.is_bad}


def folder_id_of(scan: RunScan) -> FolderId | None:
    """A lone file has none."""
    return scan.source.folder_id(scan.root) if scan.origin == scan.root else None


def _by_name(rows: Iterable[Version]) -> dict[str, list[Version]]:
    by_name: dict[str, list[Version]] = {}
    for row in rows:
        by_name.setdefault(row.name, []).append(row)
    return by_name


def _storable(save: Checkpoint) -> Checkpoint:
    """A number too large for the catalog's columns is no step."""
    if save.step is not None and not -(2**63) <= save.step < 2**63:
        return save._replace(step=None, step_kind="unknown")
    return save


def read_rollback(scan: RunScan) -> RollbackNote | None:
    try:
        with scan.source.open(scan.locate(ROLLBACK_FILE)) as file:
            data = file.read()
    except OSError:
        return None
    from ckptflow.archive.codec import decode_or_none

    note = decode_or_none(data, RollbackNote)
    return note if note and note.versions else None


def _is_in(scan: RunScan, folder: str, row: Version) -> bool:
    paths = (f"{folder}/{file.path}" for file in row.checkpoint.files[:1])
    return all(kind_at(scan.source, path, follow=True) for path in paths)


def _listed_version(save: Checkpoint, earlier: list[Version]) -> str:
    for row in reversed(earlier):
        if _times_agree(row.checkpoint, save):
            return row.id
    text = f"{save.name}\0{float(save.recorded_at or 0).hex()}"
    return blake2b(text.encode(errors="surrogateescape"), digest_size=8).hexdigest()


def _sizes(save: Checkpoint) -> list[tuple[str, int | None]]:
    return [(file.path, file.size) for file in save.files]


def _identify(
    look: _Look, save: Checkpoint, earlier: list[Version]
) -> tuple[str, Checkpoint, Version | None]:
    """Its version, what its files tell, and an earlier version of the same save if it is new."""
    version_id, save, first = _find_version(look, save, earlier)
    # A state file is rewritten after the files, so its time may still be the earlier version's.
    others = (row.checkpoint.recorded_at for row in earlier if row.id != version_id)
    if (
        not first
        and save.position is not None
        and any(_same_time(save.recorded_at, each) for each in others)
    ):
        save = save._replace(recorded_at=None, position=None)
    return version_id, save, first


def _same_time(a: float | None, b: float | None) -> bool:
    return a is not None and b is not None and abs(a - b) < 1e-3


def _times_agree(a: Checkpoint, b: Checkpoint) -> bool:
    return None in (a.recorded_at, b.recorded_at) or _same_time(a.recorded_at, b.recorded_at)


def _find_version(
    look: _Look, save: Checkpoint, earlier: list[Version]
) -> tuple[str, Checkpoint, Version | None]:
    scan, ledger, reserved = look.scan, look.ledger, look.reserved
    # A job that redoes a step to the bit has gone on with it, so that is a save of its own.
    passed = (row for row in earlier if row.id in look.passed)
    if redone := {v.id for v in passed if sizes_and_mtimes(v.checkpoint) != sizes_and_mtimes(save)}:
        reserved, earlier = {*reserved, *redone}, [v for v in earlier if v.id not in redone]
    archived = [
        row for row in earlier if row.stored or (row.has_manifest and row.id not in reserved)
    ]
    unchanged = next((row for row in archived[::-1] if row.checkpoint.files == save.files), None)
    if look.in_place and not unchanged:  # none will ever be archived, so a first check must do
        whole = (v for v in earlier[::-1] if v.status == "complete" and not v.has_manifest)
        alike = (row for row in whole if row.on_disk and row.checkpoint.files == save.files)
        unchanged = next((row for row in alike if row.id not in reserved), None)
    if unchanged and not save.problems and not look.deep:
        recorded_at = unchanged.checkpoint.recorded_at or save.recorded_at
        known = unchanged.checkpoint._replace(
            files=save.files, position=save.position, recorded_at=recorded_at
        )
        return unchanged.id, looked_at_again(scan, known), None
    save = _storable(inspect(scan, save, deep=look.deep))
    changes = (scan.source.changed_at(file.token) or 0 for file in save.files)
    save = save._replace(source_changed_at=max(changes, default=0) or None)
    first = None
    if {problem.kind for problem in save.problems} == {"missing_file"}:
        # Its format misses what `slim` has taken.
        if same := same_content(scan, save, [row for row in archived if row.slimming], ledger):
            return same.id, same.checkpoint._replace(files=save.files, position=save.position), None
    elif not save.problems:
        if same := unchanged or same_content(scan, save, archived, ledger):
            # What was recorded first holds: the same bytes listed anew are no new save.
            recorded_at = same.checkpoint.recorded_at or save.recorded_at
            return same.id, save._replace(recorded_at=recorded_at), None
        others = [
            row for row in earlier if row.has_manifest or _sizes(row.checkpoint) != _sizes(save)
        ]
        relatives = others[: -_VERSIONS_COMPARED - 1 : -1]
        first = next((row for row in relatives if is_same_save(scan, save, row, ledger)), None)
        if not (first or save.is_unknown):
            torn = torn_overwrite(
                scan, save, archived, ledger, look.now, broken=look.broken, by_name=look.by_name
            )
            save = save._replace(problems=(torn,)) if torn else save
        if is_uri(scan.root) and is_partly_replaced(save, earlier):
            stale = None if save.problems else left_from_another_step(save, earlier)
            save = save._replace(checkable=False, problems=(stale,) if stale else save.problems)
    reserved = {*reserved, *(each.version for each in scan.whole_aside())}
    for row in reversed(earlier):
        is_free = not row.has_manifest and row.id not in reserved
        if is_free and _continues(row, save, row.writer in look.strangers):
            return row.id, save, first
    # Repeatable, so that a pass that was killed finds its uploads again.
    taken = {row.id for row in earlier} | reserved
    ids = (version_id_of(save, number) for number in itertools.count())
    return next(each for each in ids if each not in taken), save, first


def version_id_of(save: Checkpoint, number: int = 0) -> str:
    return short_hash(save.name, sizes_and_mtimes(save), number)


def _continues(row: Version, save: Checkpoint, is_strangers: bool) -> bool:
    """Whether a row that was never archived stands for this save."""
    if row.checkpoint.listed:
        return _times_agree(row.checkpoint, save)
    if not row.on_disk or is_strangers or row.health in ("bad", "suspect"):
        return sizes_and_mtimes(row.checkpoint) == sizes_and_mtimes(save)
    if row.status != "complete":
        return True
    # Without hashes, only sizes and steps can tell a touched save from a new one.
    return _sizes(row.checkpoint) == _sizes(save) and row.step == save.step and not save.problems


def same_content(
    scan: RunScan, save: Checkpoint, archived: list[Version], ledger: Ledger | None
) -> Version | None:
    """The archived version that these files are, after a touch, a copy or a restore."""
    stamps = sizes_and_mtimes(save)
    alike = [row for row in reversed(archived) if _sizes(row.checkpoint) == _sizes(save)]
    alike.sort(key=lambda row: (sizes_and_mtimes(row.checkpoint) != stamps, not row.on_disk))
    for row in alike[: _OF_A_STEP_COMPARED if "{" in save.series else _VERSIONS_COMPARED]:
        contents = contents_of(row, ledger)
        pairs = sorted(
            zip(save.files, row.checkpoint.files, strict=True), key=lambda p: p[0].size or 0
        )
        if all(holds(scan, file, was, contents.get(file.path)) for file, was in pairs):
            return row
    return None


def shared_versions(scan: RunScan, rows: list[Version], ledger: Ledger) -> Iterator[Version]:
    """The saves in a folder that a run is known to have made, the run's newest first."""
    by_name = _by_name(sorted(telling_versions(rows), key=recency))
    saves = [save for save in scan.checkpoints if save.name in by_name]
    for save in sorted(saves, key=lambda save: recency(by_name[save.name][-1]), reverse=True):
        earlier = by_name[save.name]
        if save.listed:
            yield from (
                v for v in earlier if _same_time(v.checkpoint.recorded_at, save.recorded_at)
            )
        elif same := [row for row in earlier if save.files and row.checkpoint.files == save.files]:
            yield same[-1]
        elif row := same_content(scan, save, [v for v in earlier if v.has_manifest], ledger):
            yield row
