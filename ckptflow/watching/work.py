"""What a watcher's child processes do. Each is given the origins of the runs that need it."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ckptflow.archive.claims import read_claims
from ckptflow.archive.starts import write_end
from ckptflow.commands.archive import before_uploading, reasons_for_alarm
from ckptflow.commands.finish import finish
from ckptflow.commands.run import Stages
from ckptflow.commands.steps import in_background
from ckptflow.errors import StoreError
from ckptflow.log import log
from ckptflow.model.advice import Adviser
from ckptflow.model.findings import about_run
from ckptflow.model.nodes import Node
from ckptflow.model.starts import End
from ckptflow.notify.findings import payload_of
from ckptflow.notify.outbox import Outbox
from ckptflow.notify.webhook import post_finding
from ckptflow.pipeline.archive import archive_backlog, archive_folder, archive_newest, tidy
from ckptflow.pipeline.backlog import backlog_of, urgent_saves
from ckptflow.pipeline.catalog import catalog_if_possible
from ckptflow.pipeline.making_room import make_room
from ckptflow.pipeline.parse import Scan, load_run, parse_for_a_pass, put_back_leftovers
from ckptflow.pipeline.results import PassResult, RunResult, Stage, reaches
from ckptflow.pipeline.validate import Validate
from ckptflow.pipeline.values import read_until_sure
from ckptflow.rules.finishing import stopped_short, why_unfinished
from ckptflow.runs.loading import load
from ckptflow.runs.reporting import report_folder
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings
from ckptflow.text import abridged, human_size, said_of, some
from ckptflow.watching.children import Failure, announce
from ckptflow.watching.guard import job_mark
from ckptflow.watching.healing import Fault, faults_in, launch_of

_SUITE_NICENESS = 5


@dataclass(slots=True)
class Done:
    """Runs are given by their origins."""

    stored: set[str] = field(default_factory=set)
    backlog: set[str] = field(default_factory=set)  # they have more to upload
    again: set[str] = field(default_factory=set)  # the same work has to be tried again
    failures: list[Failure] = field(default_factory=list)
    unsafe: dict[str, list[Failure]] = field(default_factory=dict)  # why the newest is not stored
    due_at: float | None = None  # when a pass has something to do though nothing changes


class Faults(NamedTuple):
    """News for `exec`: all those of one run, as it is now."""

    origin: str
    found: list[Fault]


class LeftBehind(NamedTuple):
    """News for `exec`: at this time, another host had started the job anew without this one."""

    at: float


@dataclass(frozen=True)
class Work:
    settings: Settings
    sources: Sequence[str]
    name: str | None
    validate: Validate
    is_newest_in_flight: Callable[[], bool] | None = None
    node: Node | None = None
    ends_at: Callable[[], float] = lambda: math.inf  # once the watcher is told to end, its deadline
    job_has_ended: bool = False

    @property
    def job(self) -> str:
        """The name of its lease."""
        return job_mark()

    def is_own_job(self, job: str) -> bool:
        return job == self.job

    def look_out(self) -> None:
        """At each renewal of the lease."""

    def note_the_job(self, *, has_saved: bool) -> None:
        """After each look at the folder."""

    def open_archive(self) -> None:
        """Once, before all else."""
        Workspace(self.settings).take_into_use()

    def workspace(self, **options: Any) -> Workspace:
        return Workspace(self.settings, is_in_use=True, **options)

    def _scan(self, workspace: Workspace) -> Scan:
        return Scan(workspace, self.sources, self.name, patient=True)

    def _look_at(self, origins: Collection[str]) -> list[RunState]:
        return _among(self._scan(self.workspace()).to_look_at(), origins).through(load_run).states

    def _states_of(self, runs: Collection[str]) -> list[RunState]:
        """One for each of their folders, or the archive's if they have none."""
        workspace = self.workspace()
        found = [each.run for each in self._scan(workspace).to_look_at().runs if each.name in runs]
        found += [Run.of(workspace, name) for name in {*runs} - {run.name for run in found}]
        return list(map(load, found))

    def _work_on(self, origins: Collection[str], workspace: Workspace) -> PassResult:
        found = _among(self._scan(workspace).to_work_on(), origins)
        return found.through(put_back_leftovers, load_run)

    def send_newest(self, origins: Collection[str], *, has_company: bool = False) -> Done:
        """In company, what the other process is sending is not sent a second time."""

        def send(result: RunResult) -> RunResult:
            if result.state is None:
                return result
            if result.state.history.ignored:  # such a job is not left to run during the upload
                _announce_faults(result.state)
            claims = read_claims(result.state.ledger) if has_company else []
            taken = {each for claim in claims if claim.is_live for each in claim.record.uploading}
            sent = archive_newest(result, urgent_saves(result.state) - taken)
            # An upload can show that a save is bad, and then the one before it is the urgent one.
            new = {row.id for row in sent.uploaded[len(result.uploaded) :]}
            is_bad = sent.history and any(v.is_bad for v in sent.history.versions if v.id in new)
            return send(sent) if is_bad and sent.errors == result.errors else sent

        found = self._work_on(origins, self.workspace())
        return _upload(found, send, _announce_faults, job_has_ended=self.job_has_ended)

    def send_backlog(self, origins: Collection[str]) -> Done:
        def send(result: RunResult) -> RunResult:
            state = result.state
            return archive_backlog(result, state.here - urgent_saves(state)) if state else result

        workspace = self.workspace(must_give_way=self.is_newest_in_flight)
        return _upload(self._work_on(origins, workspace), send)

    def make_room(self, origins: Collection[str]) -> Done:
        for state in self._work_on(origins, self.workspace()).states:
            make_room(state)
        return Done()

    def run_hooks(self, origins: Collection[str]) -> Done:
        outbox, states = Outbox(self.workspace()), self._look_at(origins)
        return Done(again={s.run.scan.origin for s in states if not outbox.hand_over(s)})

    def review(self, origins: Collection[str]) -> Done:
        """A pass that leaves uploads and hooks to the others. It skips unchanged runs itself."""
        workspace = self.workspace()
        outbox = Outbox(
            workspace, but="upload_failed"
        )  # `raise_alarm` posts it, once it has lasted
        stages = Stages(self.validate, outbox)
        parsed = stages.begin(parse_for_a_pass(workspace, self.sources, self.name, patient=True))
        result = stages.validate(parsed).through(archive_folder, stages.catalog, stages.retain)
        result = stages.conclude(stages.meet_budgets(result))
        done = Done(failures=list(map(Failure.of, result.errors)))
        for run in result.runs:
            tell(run)
            if run.state and backlog_of(run.state):
                done.backlog.add(run.run.scan.origin)
        notes = {name: run.last_pass for name, run in result.by_name.items() if run.last_pass}
        done.due_at = min(filter(None, (note.due_at for note in notes.values())), default=None)
        if done.failures or outbox.left:
            done.again = set(origins)
        return done

    def mark_as_finished(self, origins: Collection[str]) -> Done:
        """So that a job which has ended well does not stall."""
        for state in self._look_at(origins):
            history = state.history
            last = next((s for s in reversed(history.starts) if s.is_launch), None)
            is_anothers = last is not None and last.lease and not self.is_own_job(last.lease)
            if why_unfinished(history) and not (
                stopped_short(history) or history.rivals or is_anothers
            ):
                finish(state.run.workspace, state.run.name)
        return Done()

    def record_end(
        self, runs: Collection[str], end: End, *, catalog: bool = False, will_restart: bool = False
    ) -> tuple[list[Fault], bool]:
        """Of the start under this `exec`. Returns its faults, and whether it made a good save."""
        states, faults, has_saved = self._states_of(runs), list[Fault](), False
        with suppress(StoreError):
            for state in states:  # first, or its last saves would seem to be a later job's
                report_folder(state)
        if will_restart:  # an unread save would pass for a good one
            states = [
                read_until_sure(s, lambda now: now.history.latest, record=True) for s in states
            ]
        for state in states:
            history = state.history
            own = (s for s in history.starts[::-1] if s.lease and self.is_own_job(s.lease))
            if start := next(own, None):
                faults += [each for each in faults_in(state) if each.start == start.id]
                has_saved |= any(launch_of(history, row) == start for row in history.latest)
                cause = next((each.stops for each in faults if each.stops), None)
                is_hidden = end.by in ("finished", "exit_status")  # it ended before it was stopped
                if start.lease != self.job:
                    continue  # the host that has made a start records its end
                with suppress(StoreError):
                    write_end(
                        state.ledger, start, replace(end, by=cause) if cause and is_hidden else end
                    )
                    if catalog and not start.end:
                        catalog_if_possible(state.run)
        return faults, has_saved

    def raise_alarm(self, origins: Collection[str], failure: Failure) -> Done:
        """The archive may be out of order, so this does not wait for the catalog."""
        finding = about_run(None, "upload_failed", abridged(failure.message), "archive")
        finding = replace(finding, severity=self.settings.severity(finding.kind))
        if self.settings.webhook and finding.severity != "info":
            run = self.name or some(sorted(origins), 3)
            is_one = len(origins) == 1 and all(origins)
            folder = self.workspace().place(*origins) if is_one else None
            adviser = Adviser(
                self.settings.commands, run, folder, self.node, is_named=bool(self.name)
            )
            post_finding(self.settings.webhook, {"run": run, **payload_of(finding, adviser)})
        return Done()


def politely(validate: Validate, parsed: PassResult) -> PassResult:
    """With a low priority, in a thread of its own: the others take locks that uploads wait for."""

    def run() -> PassResult:
        with suppress(OSError):
            os.nice(_SUITE_NICENESS)
        return validate(parsed)

    return in_background(run).result()


def _among(found: PassResult, origins: Collection[str]) -> PassResult:
    return replace(found, runs=[each for each in found.runs if each.run.scan.origin in origins])


def _announce_faults(state: RunState) -> None:
    announce(Faults(state.run.scan.origin, faults_in(state)))


def _upload(
    parsed: PassResult,
    send: Stage,
    then: Callable[[RunState], None] = lambda state: None,
    *,
    job_has_ended: bool = False,
) -> Done:
    done = Done(failures=list(map(Failure.of, parsed.own_errors)))
    for each in parsed.runs:
        origin, result = each.run.scan.origin, each.through(before_uploading, send, tidy)
        if result.state:
            tell(result)
            done.stored |= {origin} if result.uploaded else set()
            done.backlog |= {origin} if backlog_of(result.state) else set()
            then(result.state)
        done.again |= {origin} if result.errors else set()
        done.failures += map(Failure.of, result.errors)
        alarms = reasons_for_alarm(result, job_has_ended=job_has_ended)
        done.unsafe[origin] = list(map(Failure.of, alarms))
    return done


def tell(result: RunResult) -> None:
    aside = result.state.aside if result.state else frozenset()

    def mark(version: str | None) -> str:
        """By now the job may have made another save under its name."""
        return " (set aside)" * (version in aside)

    if result.uploaded:
        new = {row.id for row in result.uploaded}
        versions = result.history.versions if result.history else ()
        earlier = {row.name for row in versions if row.stored and row.id not in new}
        # Two lanes may both have sent a save. On a line of its own, the watcher says it once.
        for sent in [[r] for r in result.uploaded] if len(new) <= 4 else [list(result.uploaded)]:
            names = some((r.name + (mark(r.id) or " anew" * (r.name in earlier)) for r in sent), 4)
            size = human_size(sum(row.size or 0 for row in sent))
            log.info(f"{result.name}: archived {names} ({size}).")
        for row in versions:
            if row.id in new and row.health in ("bad", "suspect"):
                name = row.name + mark(row.id)
                log.warning(f"{result.name}: {name} is {row.health}: {row.diagnosis.reason}.")
        return
    for verb, rows in (
        ("pruned", result.pruned),
        ("expired", result.expired),
        ("slimmed", result.slimmed),
    ):
        if rows:
            log.info(f"{result.name}: {verb} {some((row.name for row in rows), 4)}.")
    new_findings = [f for f in result.findings if (f.first_seen or 0) >= result.run.scanned_at]
    for finding in (each for each in new_findings if each.severity != "info"):
        kind = finding.kind + mark(finding.version) if finding.name else f"{finding.kind}:"
        log.warning(f"{result.name}: {kind} {said_of(finding.name, abridged(finding.message))}.")
    if reaches(new_findings, "warning"):
        log.info(f"What to do: {result.run.settings.commands.line('status', result.name)}")
