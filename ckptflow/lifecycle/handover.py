"""Hands each newly archived save on, at least once: to `on_archived`, and to Prefect."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.archive.layout import run_token
from ckptflow.catalog.last_pass import LastPass, note_at, stored_digest
from ckptflow.errors import StoreError
from ckptflow.history.selection import archived_saves
from ckptflow.model.versions import Group, Version
from ckptflow.runs.loading import load
from ckptflow.runs.state import Run, RunState
from ckptflow.sources.locations import path_in
from ckptflow.stores.base import Store
from ckptflow.stores.locks import BusyError

Receiver = Literal["hook", "event"]


@dataclass(frozen=True, slots=True)
class _Handed:
    saves: frozenset[str]
    stored: str | None = None  # the archive's saves when nothing was owed, as in `LastPass`


@dataclass(frozen=True, slots=True)
class NewSave:
    run: str
    name: str
    version: str
    step: int | None
    uri: str
    path: str  # where the trainer saved it; it may be gone from there


def _key(receiver: Receiver, run: str) -> str:
    return f"_passes/{receiver}/{run_token(run)}.json"


def _read(run: Run, receiver: Receiver) -> _Handed | None:
    return decode_or_none(note_at(run.workspace.catalog, _key(receiver, run.name)), _Handed)


def has_handed_over(catalog: Store, receiver: Receiver, run: str, stored: str) -> bool:
    handed = decode_or_none(note_at(catalog, _key(receiver, run)), _Handed)
    return handed is not None and handed.stored == stored


def _write(run: Run, receiver: Receiver, handed: _Handed) -> None:
    run.workspace.catalog.put(_key(receiver, run.name), encode(handed))


def _mark(version: Version) -> str:
    """A save that was caught before its optimizer's file is new again once it has that."""
    return f"{version.save_key}{'' if version.save.resumable is False else '+'}"


def _before_the_first_time(state: RunState) -> _Handed:
    new, now = {row.id for row in state.archive.uncataloged}, state.run.scanned_at
    old = (v for v in state.history.versions if v.stored and (v.archived_at or 0) < now)
    return _Handed(frozenset(_mark(version) for version in old if version.id not in new))


def begin_handover(state: RunState, receiver: Receiver) -> None:
    """Before any upload, so that what a killed pass archives does not pass for old."""
    with suppress(StoreError):  # the catalog's trouble holds back no upload
        if _read(state.run, receiver) is None:
            _write(state.run, receiver, _before_the_first_time(state))


def hand_over(
    run: Run,
    known: RunState | LastPass,
    receiver: Receiver,
    deliver: Callable[[Sequence[NewSave]], bool],
    at_once: int = 1,
) -> bool:
    """Whether nothing is owed any more. `deliver` says whether it has succeeded."""
    stored = known.stored if isinstance(known, LastPass) else stored_digest(known.history)
    if has_handed_over(run.workspace.catalog, receiver, run.name, stored):
        return True
    with suppress(BusyError), run.workspace.archive.lock(f"{run_token(run.name)}.{receiver}", 0):
        state = load(run) if isinstance(known, LastPass) else known
        done = set((_read(run, receiver) or _before_the_first_time(state)).saves)
        saves = archived_saves(state.history.versions)
        owed = [save for save in saves if done.isdisjoint(map(_mark, save))]
        is_complete = True
        for batch in (owed[start : start + at_once] for start in range(0, len(owed), at_once)):
            if deliver([_described(run, save) for save in batch]):
                done.update(_mark(version) for save in batch for version in save)
                _write(run, receiver, _Handed(frozenset(done)))
            else:
                is_complete = False
        versions = state.history.versions
        expired = {_mark(version) for version in versions if version.expired_at}
        done -= expired - {_mark(version) for version in versions if version.stored}
        _write(run, receiver, _Handed(frozenset(done), stored if is_complete else None))
        return is_complete
    return False


def _described(run: Run, save: Group) -> NewSave:
    first = save[0]
    path = str(path_in(first.place.path, first.name))
    return NewSave(run.name, first.name, first.id, first.save.step, first.archive_uri or "", path)
