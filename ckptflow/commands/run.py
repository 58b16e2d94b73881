"""A pass: parse, validate, archive, catalog and retain. The flow and `--direct` both run this."""

from collections.abc import Iterable, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import groupby

from ckptflow.commands.steps import DIRECT, SMALL_RUN, Steps, in_background, in_lanes
from ckptflow.errors import Errors
from ckptflow.notify.outbox import Outbox
from ckptflow.pipeline.archive import archive_run
from ckptflow.pipeline.backlog import backlog_of, backlog_size
from ckptflow.pipeline.budget import within_budgets
from ckptflow.pipeline.catalog import catalog_run
from ckptflow.pipeline.parse import parse_for_a_pass
from ckptflow.pipeline.results import PassResult, RunResult, Stage
from ckptflow.pipeline.retain import Policies, due_policies, retain_run
from ckptflow.pipeline.validate import Validate
from ckptflow.runs.verdicts import unvalidated_series, with_verdicts
from ckptflow.runs.workspace import Workspace
from ckptflow.text import count


def run_pass(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    *,
    validate: Validate,
    steps: Steps = DIRECT,
) -> PassResult:
    stages = Stages(validate, steps.outbox(workspace), steps)
    parse = partial(parse_for_a_pass, workspace, sources, name, creates=True, load_all=steps.load)
    parsed = steps.parse(sources, parse)
    then = stages.validate_values, stages.catalog, stages.hand_over, stages.retain
    done = _upload_beside_the_suite(stages, stages.begin(parsed), *then, stages.hand_over_expired)
    return stages.conclude(stages.meet_budgets(done, stages.hand_over_expired))


class Stages:
    """The stages of a pass as steps. None is begun for a run that gives it nothing to do."""

    def __init__(self, suite: Validate, outbox: Outbox, steps: Steps = DIRECT) -> None:
        self._suite, self._outbox, self.steps = suite, outbox, steps
        self._announced: dict[int, RunResult] = {}  # by their ids
        self._may_announce_absence = True

    def begin(self, parsed: PassResult) -> PassResult:
        # A flow that fails for an absent source is announced as a failure, and one alert is enough.
        self._may_announce_absence = not (parsed.own_errors and self.steps.has_events)
        for state in parsed.states:
            self._outbox.begin(state)
        return parsed

    def validate(self, parsed: PassResult) -> PassResult:
        if not parsed.states:
            return parsed
        subject = count(len(parsed.states), "run")
        return self.steps.call("validate", subject, partial(self._suite, parsed))

    def archive(self, result: RunResult) -> RunResult:
        return self.steps.stage("archive", archive_run, result) if result.state else result

    def validate_values(self, result: RunResult) -> RunResult:
        """The upload has read them. After a suite that failed, the next pass judges them."""
        state = result.state
        has_run = state and all(verdict.digest for verdict in state.verdicts.values())
        if not (state and result.uploaded and has_run and unvalidated_series(state)):
            return result
        again = partial(self._suite, PassResult([result]))
        judged = self.steps.call("validate", f"the values of {result.name}", again)
        return judged.runs[0].with_errors(judged.own_errors)

    def catalog(self, result: RunResult) -> RunResult:
        return self.steps.stage("catalog", catalog_run, result) if result.state else result

    def hand_over(self, result: RunResult) -> RunResult:
        self._outbox.hand_over(result)
        return result

    def hand_over_expired(self, result: RunResult) -> RunResult:
        """Or the next pass would have to tell the receivers' notes of it."""
        return self.hand_over(result) if result.expired else result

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

    def announce(self, runs: Iterable[RunResult]) -> None:
        new = {id(each): each for each in runs if id(each) not in self._announced}
        self._announced |= new
        self._outbox.announce(list(new.values()))

    def conclude(self, done: PassResult) -> PassResult:
        runs = done.by_name.values()
        self.announce(r for r in runs if self._may_announce_absence or not r.run.absent)
        return replace(done, own_errors=(*done.own_errors, *self._outbox.errors))


def _upload_beside_the_suite(stages: Stages, parsed: PassResult, *then: Stage) -> PassResult:
    """A run goes on through `then` once both are done with it."""
    runs = {id(each.run): each for each in parsed.runs}
    busy = {key: each for key, each in runs.items() if each.state and backlog_of(each.state)}
    idle = [key for key, each in runs.items() if key not in busy and not each.run.absent]
    quick = {key for key, each in busy.items() if _is_small(each) and not _may_take_long(each)}
    waiting: list[RunResult] = []

    def judge() -> Errors:
        judged = stages.validate(parsed)
        runs.update(zip(list(runs), judged.runs, strict=True))
        return judged.own_errors

    def finish_idle(errors: Errors) -> Errors:
        """Their alerts do not wait for the uploads of others."""
        for key in idle:
            runs[key] = runs[key].through(stages.archive, *then)
        stages.announce(runs[key] for key in idle)
        return errors

    def send(each: RunResult) -> None:
        sent = stages.archive(each)
        if suite.done() and not (suite.exception() or _may_take_long(each)):
            finish(sent)
        else:
            waiting.append(sent)

    def finish(sent: RunResult) -> None:
        judged = runs[id(sent.run)].state
        assert sent.state and judged
        sent = replace(sent, state=with_verdicts(sent.state, judged.verdicts))
        runs[id(sent.run)] = sent.through(*then)

    if not busy:
        errors = finish_idle(judge())
        return PassResult(list(runs.values()), errors)
    import_module("pyarrow.parquet")  # two threads must not import it and numpy at once
    suite = in_background(judge)
    with stages.steps.sharing(list(busy.values())) as in_order:
        others = in_background(lambda: finish_idle(suite.result()))
        try:
            for are_small, alike in groupby(in_order, _is_small):
                in_lanes(send, [*alike], stages.steps.lanes if are_small else 1)
            suite.result()
            for are_quick, alike in groupby(waiting, lambda each: id(each.run) in quick):
                in_lanes(finish, [*alike], stages.steps.lanes if are_quick else 1)
        except Exception:
            wait([others])
            raise
        errors = others.result()
    return PassResult(list(runs.values()), errors)


def _is_small(result: RunResult) -> bool:
    """Its time goes into waiting for replies, so others may go beside it, unless limits are set."""
    settings = result.run.workspace.settings
    return backlog_size(result) <= SMALL_RUN and not (settings.jobs or settings.max_bandwidth)


def _may_take_long(result: RunResult) -> bool:
    """A hook or a log must not hold up the next run's upload, and they go one at a time."""
    return bool(result.run.settings.on_archived or result.run.settings.metrics_from)
