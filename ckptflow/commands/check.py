"""Parse and validate, and write nothing."""

from collections.abc import Sequence

from ckptflow.commands.results import PassResult, RunResult
from ckptflow.commands.run import Validate
from ckptflow.lifecycle.parse import parse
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
    return PassResult([RunResult.of(each) for each in parsed.runs], parsed.errors)
