"""A pass: parse, validate, archive, catalog and retain. The flow and `--direct` both run this."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath

from ckptflow.commands.results import PassResult, RunResult
from ckptflow.commands.steps import DIRECT, Steps
from ckptflow.lifecycle.archive import Archived, archive_run
from ckptflow.lifecycle.catalog import catalog_run
from ckptflow.lifecycle.parse import Parsed, ParsedRun, Purpose, parse
from ckptflow.lifecycle.retain import Retained, needs_retention, retain_run
from ckptflow.model.versions import Version
from ckptflow.runs.state import RunState
from ckptflow.runs.verdicts import unvalidated_series
from ckptflow.runs.workspace import Workspace
from ckptflow.text import count, some

# The suite lives above the core, which knows no Great Expectations.
Validate = Callable[[Parsed], Parsed]


def run_pass(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    *,
    validate: Validate,
    steps: Steps = DIRECT,
) -> PassResult:
    parsed = parse_step(workspace, sources, name, "pass", steps)
    results: dict[int, RunResult] = {}
    if parsed.states:
        parsed = steps.call("validate", count(len(parsed.states), "run"), partial(validate, parsed))
    errors = parsed.errors
    with steps.batches(parsed.runs) as batches:
        for batch in batches:
            done = {id(each): _finish_run(each, validate, steps) for each in batch}
            errors += steps.announce({r.name: r.last_pass for r in done.values() if r.last_pass})
            results |= done
    return PassResult([results[id(each)] for each in parsed.runs], errors)


def parse_step(
    workspace: Workspace, sources: Sequence[str], name: str | None, purpose: Purpose, steps: Steps
) -> Parsed:
    subject = some([PurePath(*PurePath(source).parts[-2:]) for source in sources], 3)
    return steps.call("parse", subject, partial(parse, workspace, sources, name, purpose))


def archive_step(state: RunState, steps: Steps) -> Archived:
    tries = steps.attempts("archive", state.run.name, partial(archive_run, state))
    return replace(tries[-1], versions=[row for each in tries for row in each.versions])


def _finish_run(parsed: ParsedRun, validate: Validate, steps: Steps) -> RunResult:
    run, state, errors = parsed.run, parsed.state, parsed.errors
    uploaded: Sequence[Version] = ()
    retained: list[Retained] = []
    if state:
        archived = archive_step(state, steps)
        uploaded, errors = archived.versions, errors + archived.errors
        state = archived.state
        # The upload has read the values. After a suite that failed, the next pass judges them.
        if (
            uploaded
            and unvalidated_series(state)
            and all(v.digest for v in state.verdicts.values())
        ):
            again = partial(validate, Parsed([ParsedRun(run, state)]))
            judged = steps.call("validate", f"the values of {run.name}", again)
            state, errors = judged.states[0], errors + judged.errors
        catalog = partial(catalog_run, state, finished=not errors)
        cataloged = steps.attempts("catalog", run.name, catalog)[-1]
        state, errors = cataloged.state, errors + cataloged.errors
    if not errors and needs_retention(run, parsed.unchanged_since):
        retain = partial(retain_run, run, state, run.settings.prune, run.settings.expire)
        retained = steps.attempts("retain", run.name, retain)
        state, errors = retained[-1].state, retained[-1].errors
    return replace(
        RunResult.of(parsed, state),
        errors=errors,
        uploaded=uploaded,
        pruned=[d.version for each in retained for d in each.pruned if not d.keep],
        expired=[d.version for each in retained for d in each.expired if not d.keep],
    )
