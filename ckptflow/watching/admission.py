"""Whether `exec` may start a job: no other has its folder or run, and the name is its user's.

It writes its lease, lists the leases again, and withdraws if another one lives.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, TypeVar

import tenacity
from msgspec.structs import replace

from ckptflow import pulse
from ckptflow.archive import leases
from ckptflow.archive.layout import short_hash
from ckptflow.archive.leases import Lease
from ckptflow.archive.starts import read_starts, write_end
from ckptflow.catalog.last_pass import read_last_pass
from ckptflow.errors import CkptflowError, DamagedObjectError, StoreError, UsageError
from ckptflow.lineage.folders import is_same_directory
from ckptflow.log import log
from ckptflow.model.checkpoints import FolderId
from ckptflow.model.starts import Launch, Maker, Start
from ckptflow.model.versions import Place
from ckptflow.runs.reporting import user_name
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.locations import LOCAL
from ckptflow.sources.uris import is_uri
from ckptflow.stores.holder import this_process
from ckptflow.text import human_duration
from ckptflow.watching.children import announce
from ckptflow.watching.work import Work
from ckptflow.workdir.occupancy import is_held_by_another

T = TypeVar("T")
_RENEWALS = 4  # within a lease's time
_TRIES = 30  # likewise


class Admitted(NamedTuple):
    """News for `exec`: this lease has to be renewed from now on."""

    lease: Lease
    run: str | None


class _HeldError(Exception):
    def __init__(self, what: str, holder: object, seconds: float) -> None:
        super().__init__(f"{what} is in use by {holder}")
        self.seconds = seconds


class Admission:
    """`exec` makes it, and the child that resumes uses it."""

    def __init__(self, work: Work, folder: str, command: str, *, take_over: bool) -> None:
        self._work, self._folder, self._command = work, folder, command
        self._take_over = take_over
        self.runs: set[str] = set()
        self.lease = Lease(
            job=work.job,
            holder=this_process(),
            user=user_name(),
            place=Place(work.settings.host_name, folder),
            seconds=work.settings.timers.lease,
        )

    def launch(self, by: Maker, at: float) -> Launch:
        return Launch(by, at, self._command, self.lease.job) if by == "exec" else Launch(by, at)

    def note(self, news: Admitted) -> None:
        self.lease = news.lease
        self.runs |= {news.run} if news.run else set()

    def wait_for(self, resume: Callable[[], T]) -> T:
        """Calls it once no other lease is in the way. It has to call `admit` before it writes."""
        began = time.monotonic()

        def attempt() -> T:
            self._take_the_folder()
            if name := (self._work.name or "").strip("/"):  # before the folder is given it
                self.admit(name)
            return resume()

        def pause(state: tenacity.RetryCallState) -> float:
            held = state.outcome and state.outcome.exception()
            assert isinstance(held, _HeldError)
            # A store's clock may count whole seconds.
            if time.monotonic() - began > held.seconds + min(held.seconds, 2):
                raise CkptflowError(
                    f"{held}. Stop that job, or give this one a folder and a name of its own."
                )
            if state.attempt_number == 1:
                log.info(f"{held}. Waiting up to {human_duration(held.seconds)} for its lease.")
            pulse.beat(waiting=True)
            return tenacity.wait_random(0.5, 1)(state) * held.seconds / _TRIES

        is_held = tenacity.retry_if_exception_type(_HeldError)
        return tenacity.Retrying(wait=pause, retry=is_held)(attempt)

    def admit(self, run: str) -> None:
        if run in self.runs:
            return
        workspace = self._work.workspace()
        ledger, starts = workspace.ledger(run), []
        subject = leases.subject_of(ledger.home)
        ended = self._take(workspace, subject, f"The run {run}", lambda _: True)
        with suppress(DamagedObjectError):  # `resume` says what to do about it
            starts = read_starts(ledger, read_last_pass(workspace.catalog, run).starts)
        if not self._take_over:
            _refuse_a_stranger(run, starts, self.lease.user, self._command)
        with suppress(StoreError):
            ledger.list_again()  # a job may have ended since it was listed
            for start in starts:
                if start.end and start.end.is_presumed:
                    write_end(ledger, start, start.end)
            for lease in ended:  # only now, since they tell when their jobs vanished
                leases.remove_lease(workspace.archive, lease, lease.subjects)
        self._hold(run)

    def _take_the_folder(self) -> None:
        if self.lease.subjects:
            return
        workspace, folder, machine = self._work.workspace(), self._folder, ""
        if not is_uri(folder):
            folder = LOCAL.resolve(folder)
            # Its job may write to another archive.
            if not self._work.node and is_held_by_another(Path(folder)):
                raise _HeldError(folder, "another `exec` on this host", self.lease.seconds)
            nearest = filter(None, map(_folder_id, (folder, *map(str, Path(folder).parents))))
            machine = next((each.machine for each in nearest), "")
        self.lease = replace(self.lease, place=workspace.place(folder))
        subject = f"folder-{short_hash(folder, machine)}"
        for lease in self._take(workspace, subject, folder, self._is_in_this_folder):
            leases.remove_lease(workspace.archive, lease, [subject])

    def _is_in_this_folder(self, other: Lease) -> bool:
        """Containers have different folders under one path, and hosts can share one."""
        own, is_same_host = self.lease, other.place == self.lease.place
        if is_same_host and other.holder.pid_space == own.holder.pid_space:
            return True
        if own.folder_id and other.folder_id:
            return is_same_directory(own.folder_id, other.folder_id, is_same_host)
        return is_same_host

    def _take(
        self, workspace: Workspace, subject: str, what: str, counts: Callable[[Lease], bool]
    ) -> list[Lease]:
        """Returns the leases that have run out."""
        store, own = workspace.archive, _renewed(self.lease)
        self.lease, own = own, replace(own, subjects=(*own.subjects, subject))
        for is_written in (False, True):
            others = leases.leases_on(store, subject, but=self._work.is_own_job)
            ended = [each for each in others if leases.has_run_out(store, subject, each)]
            if rival := next((each for each in others if each not in ended and counts(each)), None):
                if is_written:
                    leases.remove_lease(store, own, [subject])
                raise _HeldError(what, rival, rival.seconds)
            if not is_written:
                leases.write_lease(store, own, [subject])
        self.lease = own
        self._hold(None)
        return ended

    def _hold(self, run: str | None) -> None:
        self.note(news := Admitted(self.lease, run))
        announce(news)

    def keep(self, orders: Connection) -> None:
        """Renews the last lease that it was sent, also after an outage. None ends it."""
        store, lease = self._work.workspace().archive, self.lease
        while True:
            if not orders.poll(lease.seconds / _RENEWALS):
                leases.write_lease(store, _renewed(lease), lease.subjects)
                self._work.look_out()
            elif newer := orders.recv():
                lease = newer
            else:
                return leases.remove_lease(store, lease, lease.subjects)


def _folder_id(folder: str) -> FolderId | None:
    return None if is_uri(folder) else LOCAL.folder_id(folder)


def _renewed(lease: Lease) -> Lease:
    """The job may have made its folder since."""
    return replace(lease, at=time.time(), folder_id=_folder_id(lease.place.path))


def _refuse_a_stranger(run: str, starts: Sequence[Start], user: str | None, command: str) -> None:
    """The name belongs to the users and commands of its starts since it was last taken over."""
    users, commands, last = set[str | None](), set[str | None](), None
    for last in sorted((start for start in starts if start.command), key=lambda s: s.order):
        if last.user not in users and last.command not in commands:
            users, commands = set(), set()
        users.add(last.user)
        commands.add(last.command)
    if last and user and last.user and user not in users and command not in commands:
        raise UsageError(
            f"{run} is the run of {last.user}, who started another command under that name, in "
            f"{last.place.path} on {last.place.host}. Give this job a --name of its own, or add "
            "--take-over to go on from that run's saves."
        )
