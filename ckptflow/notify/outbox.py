"""Tells each receiver what it is owed: at least once, and never what it is known to have taken.

A pass calls `begin` before it uploads, `hand_over` for a run's saves, and `announce` last.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Protocol

from ckptflow.archive.layout import run_token, short_hash
from ckptflow.catalog.last_pass import LastPass, stored_digest
from ckptflow.catalog.told_notes import Receiver, read_note, read_stamps, write_note, write_stamps
from ckptflow.errors import CkptflowError, StoreError, collecting
from ckptflow.log import log
from ckptflow.model.history import History
from ckptflow.notify.findings import finding_id, findings_owed
from ckptflow.notify.hook import run_for_each
from ckptflow.notify.messages import Message, Owed, Send
from ckptflow.notify.saves import first_note, saves_owed
from ckptflow.notify.webhook import post_each
from ckptflow.runs.loading import load
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.stores.locks import BusyError
from ckptflow.stores.parallel import in_parallel

_OF_FINDINGS: tuple[Receiver, ...] = ("posted", "announced")
_OF_SAVES: tuple[Receiver, ...] = ("event", "hook")
_LOCK_TIMEOUT = 180.0  # seconds; longer than the lease of a killed holder


class Known(Protocol):
    """A run's state, or what a pass has found of it."""

    @property
    def run(self) -> Run: ...
    @property
    def last_pass(self) -> LastPass | None: ...  # None if the run could not be read
    @property
    def history(self) -> History | None: ...  # None also if it was skipped


class Outbox:
    def __init__(
        self,
        workspace: Workspace,
        events: Mapping[Receiver, Send] | None = None,
        *,
        but: str | None = None,
    ) -> None:
        """`events` lead to Prefect. Findings of the kind `but` count as posted to the webhook."""
        self.errors: list[CkptflowError] = []
        self.left: set[tuple[Receiver, str]] = set()  # the runs that a later pass has to tell of
        self._workspace, self._catalog = workspace, workspace.catalog
        self._senders = dict(events or {})
        if url := workspace.settings.webhook:
            self._senders["posted"] = partial(post_each, url, but)
        self._stamps = cache(partial(read_stamps, workspace.catalog))
        self._has_begun = False

    def begin(self, state: RunState) -> None:
        """Before any upload, so that what a killed pass archives does not pass for old."""
        self._has_begun, name = True, state.run.name
        for receiver in (each for each in _OF_SAVES if self._sender(each, state.run)):
            with suppress(StoreError):  # the catalog's trouble holds back no upload
                if read_note(self._catalog, receiver, name) is None:
                    write_note(self._catalog, receiver, name, first_note(state))

    def hand_over(self, known: Known) -> bool:
        """Its new saves, to Prefect and `on_archived`. False if a later pass has to try again."""
        name, of_the_hook = known.run.name, list[CkptflowError]()
        for receiver in _OF_SAVES:
            send = self._sender(receiver, known.run)
            if send and (receiver, name) not in self.left and self._may_owe(receiver, known):
                is_done = False
                with collecting(of_the_hook if receiver == "hook" else self.errors, name):
                    is_done = self._hand_to(receiver, send, known)
                self.left |= set() if is_done else {(receiver, name)}
        for error in of_the_hook:
            log.warning(f"{name}: on_archived is left to the next pass. {error}")
        return self.left.isdisjoint((receiver, name) for receiver in _OF_SAVES)

    def announce(self, runs: Sequence[Known]) -> None:
        """The findings that their catalogs have gained and lost, to the webhook and Prefect."""
        for receiver in _OF_FINDINGS:
            if not (send := self._senders.get(receiver)):
                continue
            with collecting(self.errors, "alerts"):
                unsure = [each for each in runs if self._may_owe(receiver, each)]
                if due := self._owing(receiver, _last_passes(unsure)):
                    with self._workspace.archive.lock("alerts", _LOCK_TIMEOUT) as lock:
                        owed = findings_owed(self._workspace, receiver, list(due))
                        self._deliver(receiver, send, owed, lock.check)
                    self.left |= {(receiver, name) for name in self._owing(receiver, due)}
        if self._has_begun or any(each.history for each in runs):  # an idle pass writes nothing
            for receiver in (*_OF_FINDINGS, *_OF_SAVES):
                self._stamp(receiver, [each for each in runs if self._sender(receiver, each.run)])

    def _sender(self, receiver: Receiver, run: Run) -> Send | None:
        if receiver == "hook":
            return partial(run_for_each, hook) if (hook := run.settings.on_archived) else None
        return self._senders.get(receiver)

    def _hand_to(self, receiver: Receiver, send: Send, known: Known) -> bool:
        run, history, last = known.run, known.history, known.last_pass or LastPass()
        last = replace(last, stored=stored_digest(history)) if history else last
        if not self._owing(receiver, {run.name: last}):
            return True
        lock = self._workspace.archive.lock
        with suppress(BusyError), lock(f"{run_token(run.name)}.{receiver}", 0):
            before = read_note(self._catalog, receiver, run.name)
            if not (before and history):
                state = load(run)
                before, history = before or first_note(state), state.history
            return self._deliver(receiver, send, saves_owed(run.name, history, before, last.stored))
        return False

    def _may_owe(self, receiver: Receiver, known: Known) -> bool:
        """For all runs that were skipped, this takes one request."""
        if (last := known.last_pass) is None:
            return False
        return bool(known.history) or not self._is_stamped(receiver, known.run.name, last)

    def _owing(self, receiver: Receiver, runs: dict[str, LastPass]) -> dict[str, LastPass]:
        """Those whose notes lack something."""

        def owes(name: str) -> bool:
            if (note := read_note(self._catalog, receiver, name)) is None:
                return True
            if receiver in _OF_SAVES:
                return note.stored != runs[name].stored
            return note.findings.keys() != set(map(finding_id, runs[name].findings))

        answers = zip(runs, in_parallel(owes, runs), strict=True)
        return {name: runs[name] for name, does_owe in answers if does_owe}

    def _deliver(
        self, receiver: Receiver, send: Send, owed: Owed, check: Callable[[], object] = lambda: None
    ) -> bool:
        """Notes each message as soon as it is taken. Returns whether all were."""
        unsent: dict[str, set[str]] = {name: set() for name in owed.notes}
        unwritten = set(unsent)

        def of_runs(messages: Sequence[Message]) -> Iterator[tuple[str, frozenset[str]]]:
            return ((each.run, each.marks) for each in messages if each.run)

        def write(name: str) -> None:
            note, lacks = owed.notes[name], unsent[name]
            if lacks:
                findings = {key: each for key, each in note.findings.items() if key not in lacks}
                note = replace(note, findings=findings, saves=note.saves - lacks, stored=None)
            write_note(self._catalog, receiver, name, note)
            unwritten.discard(name)

        for name, marks in of_runs(owed.messages):
            unsent[name] |= marks
        for taken in send(owed):
            changed = {name for name, marks in of_runs(taken) if marks & unsent[name]}
            for name, marks in of_runs(taken):
                unsent[name] -= marks
            check()
            in_parallel(write, changed)
        check()
        in_parallel(write, list(unwritten))
        return not any(unsent.values())

    def _is_stamped(self, receiver: Receiver, run: str, last: LastPass) -> bool:
        return self._stamps(receiver).get(short_hash(run)) == _stamp_of(last)

    def _stamp(self, receiver: Receiver, runs: Sequence[Known]) -> None:
        """Those that owe it nothing."""
        passes = _last_passes(runs).items()
        new = {name: last for name, last in passes if not self._is_stamped(receiver, name, last)}
        with suppress(StoreError):
            if done := new.keys() - self._owing(receiver, new):
                stamps = {short_hash(name): _stamp_of(new[name]) for name in done}
                write_stamps(self._catalog, receiver, read_stamps(self._catalog, receiver) | stamps)


def _stamp_of(last: LastPass) -> str:
    """Any later write of the run's catalog changes it."""
    return short_hash(last.revision, last.scanned_at, last.stored)


def _last_passes(runs: Sequence[Known]) -> dict[str, LastPass]:
    """Of a run with several folders, the newest."""
    pairs = [(each.run.name, each.last_pass) for each in runs if each.last_pass]
    return dict(sorted(pairs, key=lambda pair: pair[1].revision))
