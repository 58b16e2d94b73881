"""A watcher's work on one host of several."""

import math
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ckptflow import pulse
from ckptflow.commands.finish import finish
from ckptflow.commands.monitor import monitor
from ckptflow.commands.nodes import one_folder, reasons_for_alarm
from ckptflow.commands.retention import retain_found
from ckptflow.errors import CkptflowError
from ckptflow.hosts.member import Member, member_at, require_name, sender_at
from ckptflow.hosts.sending import Sent, Which, send_shares
from ckptflow.hosts.starts import is_left_behind
from ckptflow.log import log
from ckptflow.notify.outbox import Outbox
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.pipeline.failures import note_parts
from ckptflow.pipeline.logs import read_logs, with_reading
from ckptflow.pipeline.parse import load_run, put_back_leftovers
from ckptflow.pipeline.pending import pending_saves
from ckptflow.pipeline.results import PassResult, RunResult
from ckptflow.pipeline.retain import Policies, retain_run
from ckptflow.rules.finishing import stopped_short, why_unfinished
from ckptflow.runs.loading import load
from ckptflow.runs.reporting import report_folder
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.processes import Identity, all_processes
from ckptflow.text import human_size, some
from ckptflow.watching.children import Failure, announce
from ckptflow.watching.guard import job_mark
from ckptflow.watching.healing import faults_in
from ckptflow.watching.work import Done, Faults, LeftBehind, Work, tell
from ckptflow.workdir.occupancy import JOB_MARK

_LOOK_AGAIN = 60.0  # seconds, while the first host awaits others
_LOOK_AT_THE_JOB = 5.0
_STRAGGLES = 3  # times `timers.quiet`, by which a host may begin later than another


class _Retries:
    """When the job's busiest processes were started. A launcher that restarts it replaces them."""

    def __init__(self) -> None:
        self.times: dict[Identity, float] = {}
        self._due = 0.0

    def look(self, *, at_once: bool) -> None:
        if at_once or time.monotonic() > self._due:
            self._due = time.monotonic() + _LOOK_AT_THE_JOB
            own = [each for each in all_processes() if each.has_variable(JOB_MARK, job_mark())]
            busiest = max(own, key=lambda each: (each.cpu, -each.born), default=None)
            if busiest and busiest.age() < min(own, key=lambda each: each.born).age() - 1:
                self.times.setdefault(busiest.identity, time.time() - busiest.age())


@dataclass(frozen=True)
class NodeWork(Work):
    """Each host sends and prunes its own shares. The first also looks after the run."""

    retries: _Retries = field(default_factory=_Retries)

    def __post_init__(self) -> None:
        one_folder(self.sources)
        require_name(self.name)

    @property
    def job(self) -> str:
        """It tells the host's number, so that no host has to read the leases of all others."""
        assert self.node
        return f"{job_mark()}.{self.node.number}.{self.node.total}"

    def is_own_job(self, job: str) -> bool:
        """Also another host of it. A second such job meets its own numbers."""
        theirs, own = job.split(".")[1:], self.job.split(".")[1:]
        return job == self.job or (theirs[1:] == own[1:] and theirs != own)

    def look_out(self) -> None:
        at = time.time()
        with suppress(CkptflowError, OSError):
            if is_left_behind(self._member()):
                announce(LeftBehind(at))

    def note_the_job(self, *, has_saved: bool) -> None:
        self.retries.look(at_once=has_saved)

    def _member(self) -> Member:
        assert self.node
        return member_at(self.workspace(), self.sources[0], self.name, self.node)

    def _states_of(self, runs: Collection[str]) -> list[RunState]:
        return [load(self._member().run)]

    def _look_at(self, origins: Collection[str]) -> list[RunState]:
        return [load(self._member().of_all)]

    def _work_on(self, origins: Collection[str], workspace: Workspace) -> PassResult:
        return PassResult([RunResult(self._member().run)]).through(put_back_leftovers, load_run)

    def send_newest(self, origins: Collection[str], *, has_company: bool = False) -> Done:
        """It stays until the others have sent their parts, so that all finish the same saves."""
        is_last, timers = self.ends_at() < math.inf, self.settings.timers
        which: Which = "newest" if is_last or has_company else "next"
        longest = timers.lease / 2 if is_last else _STRAGGLES * timers.quiet

        def patience(began: float) -> float:
            return min(longest, max(self.ends_at() - began, 0.5))

        member, sent, done = self._send(self.workspace(), which)
        until = time.monotonic() + timers.quiet + patience(time.monotonic())
        # In a shared folder, another host may still be writing the last save.
        while is_last and sent.awaits_a_mate and time.monotonic() < until:
            pulse.beat()
            time.sleep(timers.quiet / 2)
            member, sent, done = self._send(self.workspace(), which)
        if not (slots := sent.slots):
            return done
        state, origin = slots.state, member.run.scan.origin
        for slot, share in sent.awaited[:1]:
            stays = partial(slots.is_the_last, slot)
            slots.see_through(slot, share, partial(patience, time.monotonic()), stays)
            state, done.stored = load(member.run), {origin}
        announce(Faults(origin, faults_in(state)))
        if sent.completed:
            log.info(f"{sent.run}: all parts of {some(sent.completed, 4)} have arrived.")
        is_left = any(member.parts.slot(slot.id) for slot, _ in sent.awaited[:1])
        if is_left and (pending := [p for p in pending_saves(state) if not p.is_hopeless]):
            error = CkptflowError(f"{sent.run}: {pending[-1]}.")
            done.unsafe[origin].append(Failure.of(error))
            if is_last or any(each.is_overdue for each in pending):
                units = [each.slot.unit for each in pending]
                note_parts(member.run, member.node, units, [error], state.failure)
                done.failures.append(Failure.of(error))
        if is_left or (sent.stored and sent.newest in sent.unsent):
            done.again = {origin}
        return done

    def send_backlog(self, origins: Collection[str]) -> Done:
        return self._send(self.workspace(must_give_way=self.is_newest_in_flight), "backlog")[2]

    def _send(self, workspace: Workspace, which: Which) -> tuple[Member, Sent, Done]:
        assert self.node
        member = sender_at(workspace, self.sources[0], self.name, self.node)
        origin = {member.run.scan.origin}
        if member.run.settings.on_archived:
            Outbox(workspace).begin(load(member.of_all))
        sent = send_shares(member, which, list(self.retries.times.values()))
        if sent.stored:
            what, size = some(sent.stored, 4), human_size(sum(sent.stored.values()))
            log.info(f"{sent.run}: archived the part of {what} on {member.node} ({size}).")
        done = Done(
            stored=origin if sent.stored or sent.completed else set(),
            backlog=origin if sent.unsent.keys() - {sent.newest} else set(),
            # A file can be closed without a change that would draw another look.
            again=origin if sent.errors or (which != "backlog" and sent.may_settle) else set(),
            failures=list(map(Failure.of, sent.errors)),
            unsafe={
                each: [*map(Failure.of, reasons_for_alarm(sent, member.node))] for each in origin
            },
        )
        return member, sent, done

    def review(self, origins: Collection[str]) -> Done:
        member, results, done = self._member(), list[RunResult](), Done()
        run, settings = member.run, member.run.settings
        if member.node.number == 0:
            state = report_folder(load(run))
            if reading := read_logs(state):
                with run.workspace.lock(run.name) as lock:
                    write_catalog(with_reading(load(member.of_all), reading), lock)
            seen = monitor(run.workspace, validate=self.validate, only=run.name)
            done.failures, results = list(map(Failure.of, seen.own_errors)), list(seen.runs)
            done.due_at = next((r.last_pass.due_at for r in results if r.last_pass), None)
            if member.parts.slots():  # the last part may come from any host
                done.due_at = run.workspace.now() + _LOOK_AGAIN
        if settings.prune and (settings.prune.has_rules or settings.prune.has_budget):
            own = self._work_on(origins, run.workspace)
            results += retain_found(own, lambda _: Policies(settings.prune), apply=True).runs
        expire = settings.expire if settings.expire and settings.expire.has_rules else None
        if (
            member.node.number == 0
            and (expire or settings.slim)
            and not any(r.errors for r in results)
        ):
            retain = partial(retain_run, policies=Policies(None, expire, settings.slim))
            results += [RunResult(member.of_all).through(retain)] if results else []
        for each in results:
            tell(each)
            done.failures += map(Failure.of, each.errors)
        done.again = set(origins if done.failures else ())
        return done

    def mark_as_finished(self, origins: Collection[str]) -> Done:
        [state] = self._look_at(origins)
        history = state.history
        is_due = history.versions and why_unfinished(history) and not stopped_short(history)
        if is_due and self.node and self.node.number == 0:
            finish(state.run.workspace, state.run.name)
        return Done()
