"""`ckptflow reject` and `ckptflow accept`."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, Common, Run, Whole

Reason = Annotated[str | None, Parameter(help="Why; it is shown wherever the saves are.")]


@Parameter(name="*", group="Which saves")
@dataclass(frozen=True, kw_only=True)
class Saves:
    from_step: Annotated[Whole, Parameter(help="Those at this step or beyond.")] = None
    step: Annotated[Whole, Parameter(help="Those at this step.")] = None
    checkpoint: Annotated[str | None, Parameter(help="The newest of this name.")] = None


SAVES = Saves()


def reject(
    run: Run, /, *, saves: Saves = SAVES, reason: Reason = None, common: Common = COMMON
) -> int:
    """Mark saves as bad, so that no machine resumes from them. Later saves are not affected.

    Example: ckptflow reject exp1 --from-step 4300 --reason "corrupt data shard"
    """
    return _rule(run, saves, reason, common, accept=False)


def accept(
    run: Run, /, *, saves: Saves = SAVES, reason: Reason = None, common: Common = COMMON
) -> int:
    """Mark saves as good, whatever their values show. It undoes `reject`.

    Example: ckptflow accept exp1 --step 4300
    """
    return _rule(run, saves, reason, common, accept=True)


def _rule(run: str, saves: Saves, reason: str | None, common: Common, *, accept: bool) -> int:
    from ckptflow.cli.output.terminal import print_json
    from ckptflow.commands import ruling
    from ckptflow.text import printable, some

    chosen = ruling.Saves(**vars(saves))
    result = ruling.rule(common.workspace(), run, chosen, accept=accept, reason=reason)
    latest = result.latest[0].name if result.latest else None
    if common.json:
        versions = [{"name": row.name, "version": row.id} for row in result.versions]
        health = "good" if accept else "bad"
        print_json({"run": run, "health": health, "versions": versions, "latest": latest})
    else:
        names = some(dict.fromkeys(row.name for row in result.versions))
        print(printable(f"{'Accepted' if accept else 'Rejected'} {names}."))
        print(printable(f"{run} resumes from {latest or 'no save'}."))
    return 0
