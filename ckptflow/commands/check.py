"""Parse and validate, and write nothing."""

from collections.abc import Sequence
from dataclasses import replace

from ckptflow.commands.latest import latest_here
from ckptflow.commands.results import PassResult, RunResult
from ckptflow.commands.run import Validate
from ckptflow.lifecycle.parse import parse
from ckptflow.runs.search import scan_options
from ckptflow.runs.surveying import left_out_of
from ckptflow.runs.workspace import Workspace


def check(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    *,
    validate: Validate,
    deep: bool = False,
) -> PassResult:
    parsed = validate(parse(workspace, sources, name, "look", deep=deep))
    options, results = scan_options(workspace.settings), []
    for each in parsed.runs:
        left_out = left_out_of(each.run.scan, each.run.settings, options)
        here = latest_here(each.state) if each.state else None
        results.append(replace(RunResult.of(each), left_out=left_out, latest_here=here))
    return PassResult(results, parsed.errors)
