"""A pass: parse, validate, archive, catalog and retain. The flow and `--direct` both run this."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import groupby
from pathlib import PurePath

from ckptflow.commands.results import PassResult, RunResult
from ckptflow.commands.steps import DIRECT, Steps, in_background, in_lanes
from ckptflow.errors import CkptflowError
from ckptflow.lifecycle.archive import Archived, archive_run
from ckptflow.lifecycle.backlog import backlog_of
from ckptflow.lifecycle.budget import within_budgets
from ckptflow.lifecycle.catalog import catalog_run
from ckptflow.lifecycle.parse import Parsed, ParsedRun, Purpose, parse
from ckptflow.lifecycle.retain import needs_retention, retain_run
from ckptflow.runs.state import RunState
from ckptflow.runs.verdicts import unvalidated_series, with_verdicts
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Policy
from ckptflow.text import count, some

# The suite lives above the core, which knows no Great Expectations.
Validate = Callable[[Parsed], Parsed]
_SMALL_BACKLOG = 16 << 20  # bytes
_SMALL_AT_ONCE = 2


def run_pass(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    *,
    validate: Validate,
    steps: Steps = DIRECT,
) -> PassResult:
    parsed = parse_step(workspace, sources, name, "pass", steps, creates=True)
    return Pass(workspace, validate, steps).carry_out(parsed)


def parse_step(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None,
    purpose: Purpose,
    steps: Steps,
    *,
    creates: bool = False,
) -> Parsed:
    subject = some([PurePath(*PurePath(source).parts[-2:]) for source in sources], 3)
    return steps.call(
        "parse", subject, partial(parse, workspace, sources, name, purpose, creates=creates)
    )


def archive_step(state: RunState, steps: Steps) -> Archived:
    tries = steps.attempts("archive", state.run.name, partial(archive_run, state))
    return replace(tries[-1], versions=[row for each in tries for row in each.versions])


def _is_small(parsed: ParsedRun) -> bool:
    """Its time goes into waiting for replies, so others may go beside it, unless limits are set."""
    settings = parsed.run.workspace.settings
    size = sum(row.size or 0 for row in backlog_of(parsed.state)) if parsed.state else 0
    return size <= _SMALL_BACKLOG and not (settings.jobs or settings.max_bandwidth)


class Pass:
    """What follows the parse stage. The uploads run beside the suite; all else waits for both."""

    def __init__(self, workspace: Workspace, validate: Validate, steps: Steps = DIRECT) -> None:
        self._workspace, self._validate, self._steps = workspace, validate, steps
        self._results: dict[int, RunResult] = {}  # by the id of the parsed run
        self._states: dict[int, RunState | None] = {}
        self._judged: dict[int, RunState | None] = {}
        self._errors: list[CkptflowError] = []
        self.outbox = steps.outbox(workspace)

    def carry_out(self, parsed: Parsed) -> PassResult:
        for state in parsed.states:
            self.outbox.begin(state)
        busy = [each for each in parsed.runs if each.state and self.has_uploads(each.state)]
        uploading = set(map(id, busy))
        idle = [each for each in parsed.runs if id(each) not in uploading]
        if busy:
            import_module("pyarrow.parquet")  # two threads must not import it and numpy at once
            suite = in_background(partial(self._judge, parsed))
            with self._steps.sharing(busy) as in_order:
                self._upload(in_order, suite, in_background(partial(self._after, suite, idle)))
        else:
            self._judge(parsed)
            self._finish_all(idle)
        self._results |= {id(each): RunResult.of(each) for each in parsed.absent}
        # A flow that fails for an absent source is announced as a failure, and one alert is enough.
        absent = () if parsed.errors and self._steps.has_events else parsed.absent
        self._announce([*busy, *self._meet_budgets(parsed.runs), *absent])
        runs = [self._results[id(each)] for each in [*parsed.runs, *parsed.absent]]
        return PassResult(runs, (*self._errors, *self.outbox.errors))

    def has_uploads(self, state: RunState) -> bool:
        return bool(backlog_of(state))

    def archive(self, state: RunState) -> Archived:
        return archive_step(state, self._steps)

    def hand_on(self, result: RunResult) -> None:
        self.outbox.hand_over(result)

    def _judge(self, parsed: Parsed) -> None:
        judged = parsed
        if parsed.states:
            subject = count(len(parsed.states), "run")
            judged = self._steps.call("validate", subject, partial(self._validate, parsed))
        self._errors += judged.errors
        self._judged = {id(a): b.state for a, b in zip(parsed.runs, judged.runs, strict=True)}

    def _after(self, suite: Future[None], idle: Sequence[ParsedRun]) -> None:
        """The alerts of runs with nothing to upload do not wait for those that have."""
        suite.result()
        self._finish_all(idle)

    def _finish_all(self, runs: Sequence[ParsedRun]) -> None:
        for each in runs:
            self._finish(each, self.archive(each.state) if each.state else None)
        self._announce(runs)

    def _upload(self, runs: Sequence[ParsedRun], suite: Future[None], idle: Future[None]) -> None:
        waiting: list[tuple[ParsedRun, Archived | None]] = []

        def send(each: ParsedRun) -> None:
            archived = self.archive(each.state) if each.state else None
            # A hook may take long, and must not hold up the next run's upload.
            if suite.done() and not (suite.exception() or each.run.settings.on_archived):
                self._finish(each, archived)
            else:
                waiting.append((each, archived))

        try:
            for are_small, alike in groupby(runs, _is_small):
                in_lanes(send, [*alike], _SMALL_AT_ONCE if are_small else 1)
            suite.result()
            for each, archived in waiting:
                self._finish(each, archived)
        except Exception:
            wait([idle])
            raise
        idle.result()

    def _finish(self, parsed: ParsedRun, archived: Archived | None) -> None:
        run, state, errors = parsed.run, None, parsed.errors
        if archived and (judged := self._judged[id(parsed)]):
            state = with_verdicts(archived.state, judged.verdicts)
            errors += archived.errors
            # The upload has read the values. After a suite that failed, the next pass judges them.
            has_run = all(verdict.digest for verdict in state.verdicts.values())
            if archived.versions and unvalidated_series(state) and has_run:
                again = partial(self._validate, Parsed([ParsedRun(run, state)]))
                second = self._steps.call("validate", f"the values of {run.name}", again)
                state, errors = second.states[0], errors + second.errors
            catalog = partial(catalog_run, state, finished=not errors)
            cataloged = self._steps.attempts("catalog", run.name, catalog)[-1]
            state, errors = cataloged.state, errors + cataloged.errors
        uploaded = archived.versions if archived else ()
        result = replace(RunResult.of(parsed, state), errors=errors, uploaded=uploaded)
        self._results[id(parsed)], self._states[id(parsed)] = result, state
        self.hand_on(result)
        if not errors and needs_retention(run, parsed.unchanged_since):
            on_disk = run.settings.prune
            self._retain(parsed, None if on_disk and on_disk.has_budget else on_disk)

    def _retain(self, parsed: ParsedRun, on_disk: Policy | None) -> None:
        run, before = parsed.run, self._results[id(parsed)]
        retain = partial(
            retain_run,
            run,
            self._states[id(parsed)],
            on_disk,
            run.settings.expire,
            run.settings.slim,
        )
        tries = self._steps.attempts("retain", run.name, retain)
        self._states[id(parsed)] = tries[-1].state
        self._results[id(parsed)] = replace(
            RunResult.of(parsed, tries[-1].state),
            errors=tries[-1].errors,
            uploaded=before.uploaded,
            pruned=[*before.pruned, *(d.version for t in tries for d in t.pruned if not d.keep)],
            expired=[*before.expired, *(d.version for t in tries for d in t.expired if not d.keep)],
            slimmed=[*before.slimmed, *(d.version for t in tries for d in t.slimmed if not d.keep)],
        )
        # Or the next pass would have to tell the receivers' notes of it.
        if self._results[id(parsed)].expired:
            self.hand_on(self._results[id(parsed)])

    def _meet_budgets(self, runs: Sequence[ParsedRun]) -> list[ParsedRun]:
        """Last, since a budget holds across runs. Returns the runs that it has pruned."""
        now = [
            replace(each, state=self._states[id(each)], errors=self._results[id(each)].errors)
            for each in runs
        ]
        policies = within_budgets(now, [each.run.settings.prune for each in runs], record=True)
        pruned = []
        for each, policy in zip(runs, policies, strict=True):
            if policy is not each.run.settings.prune:
                self._retain(each, policy)
                pruned.append(each)
        return pruned

    def _announce(self, runs: Sequence[ParsedRun]) -> None:
        self.outbox.announce([self._results[id(each)] for each in runs])
