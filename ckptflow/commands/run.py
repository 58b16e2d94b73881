"""A pass: parse, validate, archive, catalog and retain. The flow and `--direct` both run this."""

from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import groupby
from typing import get_args

from ckptflow.commands.steps import DIRECT, Steps, in_background, in_lanes
from ckptflow.errors import CkptflowError, collecting
from ckptflow.lifecycle.archive import archive_run
from ckptflow.lifecycle.backlog import backlog_of, backlog_size
from ckptflow.lifecycle.budget import within_budgets
from ckptflow.lifecycle.catalog import catalog_run
from ckptflow.lifecycle.handover import begin_handover, hand_over
from ckptflow.lifecycle.hook import prepare_hook, run_hook
from ckptflow.lifecycle.parse import parse_for_a_pass
from ckptflow.lifecycle.results import PassResult, RunResult, Stage
from ckptflow.lifecycle.retain import Policies, due_policies, retain_run
from ckptflow.lifecycle.told import Receiver, Told
from ckptflow.lifecycle.validate import Validate
from ckptflow.runs.verdicts import unvalidated_series, with_verdicts
from ckptflow.runs.workspace import Workspace
from ckptflow.text import count

_EVENTS_AT_ONCE = 500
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
    stages, messages = Stages(validate, steps), Messages(workspace, steps)
    parsed = steps.parse(sources, partial(parse_for_a_pass, workspace, sources, name))
    messages.prepare(parsed)
    then = (stages.validate_values, stages.catalog, messages.hand_on, stages.retain)
    done = _upload_beside_the_suite(parsed, stages, messages, *then, messages.hand_on_expired)
    return messages.conclude(stages.meet_budgets(done, messages.hand_on_expired))


@dataclass(frozen=True)
class Stages:
    """The stages of a pass as steps. None is begun for a run that gives it nothing to do."""

    suite: Validate
    steps: Steps = DIRECT

    def validate(self, parsed: PassResult) -> PassResult:
        if not parsed.states:
            return parsed
        subject = count(len(parsed.states), "run")
        return self.steps.call("validate", subject, partial(self.suite, parsed))

    def archive(self, result: RunResult) -> RunResult:
        return self.steps.stage("archive", archive_run, result) if result.state else result

    def validate_values(self, result: RunResult) -> RunResult:
        """The upload has read them. After a suite that failed, the next pass judges them."""
        state = result.state
        has_run = state and all(verdict.digest for verdict in state.verdicts.values())
        if not (state and result.uploaded and has_run and unvalidated_series(state)):
            return result
        again = partial(self.suite, PassResult([result]))
        judged = self.steps.call("validate", f"the values of {result.name}", again)
        return judged.runs[0].with_errors(judged.own_errors)

    def catalog(self, result: RunResult) -> RunResult:
        return self.steps.stage("catalog", catalog_run, result) if result.state else result

    def retain(self, result: RunResult, policies: Policies | None = None) -> RunResult:
        if policies := policies or due_policies(result):
            return self.steps.stage("retain", partial(retain_run, policies=policies), result)
        return result

    def meet_budgets(self, done: PassResult, *then: Stage) -> PassResult:
        """Last, since a budget holds across runs. Those that it prunes go through `then`."""
        runs = list(done.runs)
        wanted = [each.run.settings.prune for each in runs]
        for index, policy in enumerate(within_budgets(runs, wanted, record=True)):
            if policy is not (settings := runs[index].run.settings).prune:
                policies = Policies(policy, settings.expire, settings.slim)
                runs[index] = self.retain(runs[index], policies).through(*then)
        return replace(done, runs=runs)


def _upload_beside_the_suite(
    parsed: PassResult, stages: Stages, messages: "Messages", *then: Stage
) -> PassResult:
    """A run goes on through `then` once both are done with it."""
    runs, place = list(parsed.runs), {id(each): n for n, each in enumerate(parsed.runs)}
    busy = [each for each in runs if each.state and backlog_of(each.state)]
    idle = sorted(place[key] for key in place.keys() - set(map(id, busy)))
    waiting: list[int] = []

    def finish(index: int, judged: PassResult) -> None:
        result, verdicts = runs[index], judged.runs[index].state
        if result.state and verdicts:
            result = replace(result, state=with_verdicts(result.state, verdicts.verdicts))
        runs[index] = result.through(*then)

    def finish_idle(judged: PassResult) -> None:
        """Their alerts do not wait for the uploads of others."""
        present = [index for index in idle if not runs[index].run.absent]
        for index in present:
            runs[index] = judged.runs[index].through(stages.archive, *then)
        messages.announce([runs[index] for index in present])

    def send(each: RunResult) -> None:
        runs[index := place[id(each)]] = stages.archive(each)
        # A hook may take long, and must not hold up the next run's upload.
        if suite.done() and not (suite.exception() or each.run.settings.on_archived):
            finish(index, suite.result())
        else:
            waiting.append(index)

    if not busy:
        finish_idle(judged := stages.validate(parsed))
        return replace(judged, runs=runs)
    import_module("pyarrow.parquet")  # two threads must not import it and numpy at once
    suite = in_background(partial(stages.validate, parsed))
    with stages.steps.sharing(busy) as in_order:
        others = in_background(lambda: finish_idle(suite.result()))
        try:
            for are_small, alike in groupby(in_order, _is_small):
                in_lanes(send, [*alike], _SMALL_AT_ONCE if are_small else 1)
            for index in waiting:
                finish(index, suite.result())
        except Exception:
            wait([others])
            raise
        others.result()
    return replace(suite.result(), runs=runs)


def _is_small(result: RunResult) -> bool:
    """Its time goes into waiting for replies, so others may go beside it, unless limits are set."""
    settings = result.run.workspace.settings
    return backlog_size(result) <= _SMALL_BACKLOG and not (settings.jobs or settings.max_bandwidth)


class Messages:
    """All that a pass tells its receivers: new saves, and alerts."""

    def __init__(self, workspace: Workspace, steps: Steps) -> None:
        self._workspace, self._steps = workspace, steps
        self._errors: list[CkptflowError] = []
        self._refused: set[str] = set()  # runs whose saves a receiver has not taken
        self._announced: set[tuple[str, int]] = set()  # runs, with the revisions of their notes
        self._told = Told(workspace.catalog)
        self._has_source_errors = False

    def prepare(self, parsed: PassResult) -> None:
        self._has_source_errors = bool(parsed.own_errors)
        for state in parsed.states:
            prepare_hook(state)
            if self._steps.has_events:
                begin_handover(state, "event")

    def hand_on(self, result: RunResult) -> RunResult:
        if known := result.state or result.last_pass:
            if self._owes("event", result):
                emit, is_taken = self._steps.emit_archived, False
                with collecting(self._errors, result.name):
                    is_taken = hand_over(result.run, known, "event", emit, _EVENTS_AT_ONCE)
                self._refused |= set() if is_taken else {result.name}
            if self._owes("hook", result) and not run_hook(result.run, known):
                self._refused.add(result.name)
        return result

    def hand_on_expired(self, result: RunResult) -> RunResult:
        """Or the next pass would have to tell the receivers' notes of it."""
        is_due = result.expired and result.name not in self._refused
        return self.hand_on(result) if is_due else result

    def announce(self, results: Sequence[RunResult]) -> None:
        cataloged = {
            name: note
            for name, each in PassResult(results).by_name.items()
            if (note := each.last_pass) and (name, note.revision) not in self._announced
            if self._owes("posted", each) or self._owes("announced", each)
        }
        self._announced.update((name, note.revision) for name, note in cataloged.items())
        if cataloged:
            self._errors += self._steps.announce(self._workspace, cataloged)

    def conclude(self, done: PassResult) -> PassResult:
        # A flow that fails for an absent source is announced as a failure, and one alert is enough.
        is_told = self._has_source_errors and self._steps.has_events
        self.announce([each for each in done.runs if not (each.run.absent and is_told)])
        for receiver in get_args(Receiver) if done.states else ():
            heard = (each for each in done.by_name.values() if self._listens(receiver, each))
            self._told.record(receiver, {r.name: r.last_pass for r in heard if r.last_pass})
        return replace(done, own_errors=(*done.own_errors, *self._errors))

    def _listens(self, receiver: Receiver, result: RunResult) -> bool:
        wanted = {
            "hook": result.run.settings.on_archived,
            "posted": self._workspace.settings.webhook,
        }
        return bool(wanted.get(receiver, self._steps.has_events))

    def _owes(self, receiver: Receiver, result: RunResult) -> bool:
        """Whether it may."""
        if not (result.last_pass and self._listens(receiver, result)):
            return False
        return not (result.skipped and self._told.knows(receiver, result.name, result.last_pass))
