"""Which archived saves a receiver is owed."""

from uuid import NAMESPACE_URL, uuid5

from ckptflow.catalog.told_notes import Told
from ckptflow.model.history import History
from ckptflow.model.versions import Group, Version
from ckptflow.notify.messages import ARCHIVED, Message, Owed
from ckptflow.rules.selection import archived_saves
from ckptflow.runs.state import RunState
from ckptflow.sources.locations import path_in
from ckptflow.text import printable


def _mark(version: Version) -> str:
    """A save that was caught before its optimizer's file is new again once it has that."""
    return f"{version.save_key}{'' if version.checkpoint.resumable is False else '+'}"


def first_note(state: RunState) -> Told:
    """What was in the catalog before a receiver was set up counts as told."""
    new, now = {row.id for row in state.archive.uncataloged}, state.run.scanned_at
    old = (v for v in state.history.versions if v.stored and (v.archived_at or 0) < now)
    return Told(saves=frozenset(_mark(version) for version in old if version.id not in new))


def saves_owed(run: str, history: History, before: Told, stored: str) -> Owed:
    versions = history.versions
    saves = (_message(run, save) for save in archived_saves(versions))
    messages = [each for each in saves if before.saves.isdisjoint(each.marks)]
    expired = {_mark(v) for v in versions if v.expired_at} - {
        _mark(v) for v in versions if v.stored
    }
    told = before.saves.union(*(each.marks for each in messages)) - expired
    return Owed(messages, {run: Told(saves=told, stored=stored)})


def _message(run: str, save: Group) -> Message:
    first, uri = save[0], save[0].archive_uri or ""
    path = str(path_in(first.place.path, first.name))  # it may be gone from there
    payload = {"name": first.name, "version": first.id, "step": first.step}
    payload |= {"run": run, "uri": uri, "path": path}
    marks = frozenset(map(_mark, save))
    return Message(uuid5(NAMESPACE_URL, printable(uri)), ARCHIVED, run, payload, marks)
