"""Parse and validate, and write nothing."""

from collections.abc import Sequence
from dataclasses import replace

from ckptflow.commands.latest import latest_here
from ckptflow.pipeline.parse import Scan, load_run
from ckptflow.pipeline.results import PassResult, RunResult
from ckptflow.pipeline.validate import Validate
from ckptflow.pipeline.values import with_values_of
from ckptflow.runs.search import left_out_of, scan_options
from ckptflow.runs.workspace import Workspace


def check(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    *,
    validate: Validate,
    deep: bool = False,
) -> PassResult:
    found = Scan(workspace, sources, name).to_look_at()
    return validate(found.through(_load_deeply if deep else load_run)).through(_survey)


def _load_deeply(result: RunResult) -> RunResult:
    result = load_run(RunResult(replace(result.run, deep=True)))
    assert result.state
    here = result.state.here
    unread = [row for row in result.state.history.versions if row.id in here and row.is_unread]
    return replace(result, state=with_values_of(result.state, unread, record=False))


def _survey(result: RunResult) -> RunResult:
    run, here = result.run, latest_here(result.state) if result.state else None
    left_out = left_out_of(run.scan, run.settings, scan_options(run.workspace.settings))
    return replace(result, left_out=left_out, latest_here=here)
