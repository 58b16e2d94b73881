"""The commands that judge saves and findings."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import Common, Mode, Runs, Save, Whole
from ckptflow.cli.output.terminal import print_json
from ckptflow.errors import UsageError
from ckptflow.text import count, figure, printable, some

_SAVES_SHOWN = 20

Reason = Annotated[str | None, Parameter(help="Why; it is shown wherever the saves are.")]


@Parameter(name="*", group="Which saves")
@dataclass(frozen=True, kw_only=True)
class Saves:
    from_step: Annotated[Whole, Parameter(help="Those at this step or beyond.")] = None
    step: Annotated[Whole, Parameter(help="Those at this step.")] = None
    checkpoint: Annotated[str | None, Parameter(help="The newest of this name.")] = None


def reject(
    run: Save, /, *, saves: Saves = Saves(), reason: Reason = None, common: Common = Common()
) -> int:
    """Mark saves as bad, so that no machine resumes from them. A new start's saves still count.

    Example: ckptflow reject exp1 --from-step 4300 --reason "corrupt data shard"
    """
    return _rule(run, saves, reason, common, accept=False)


def accept(
    run: Save, /, *, saves: Saves = Saves(), reason: Reason = None, common: Common = Common()
) -> int:
    """Mark saves as good, whatever their values show. It undoes `reject`.

    Example: ckptflow accept exp1@4300
    """
    return _rule(run, saves, reason, common, accept=True)


def _rule(run: str, saves: Saves, reason: str | None, common: Common, *, accept: bool) -> int:
    from ckptflow.commands import ruling

    chosen = ruling.Saves(**vars(saves))
    result = ruling.rule(common.workspace(), run, chosen, accept=accept, reason=reason)
    run, latest = result.run, result.latest[0].name if result.latest else None
    versions = [{"name": row.name, "version": row.id} for row in result.versions]
    health, verb = ("good", "Accepted") if accept else ("bad", "Rejected")
    common.answer(
        {"run": run, "health": health, "versions": versions, "latest": latest},
        f"{verb} {some(dict.fromkeys(row.name for row in result.versions))}.",
        f"{run} resumes from {latest or 'no save'}.",
    )
    return 0


def score(
    run: Save,
    /,
    *scores: Annotated[str, Parameter(help="NAME=VALUE, such as mmlu=0.61.")],
    files: Annotated[
        list[str] | None,
        Parameter(
            name="--from",
            metavar="FILE",
            help="Read them from CSV, JSON lines or TensorBoard's event files. May be repeated.",
        ),
    ] = None,
    step: Annotated[Whole, Parameter(help="The save at this step.")] = None,
    attempt: Annotated[Whole, Parameter(help="With a step; else the newest.")] = None,
    checkpoint: Annotated[str | None, Parameter(help="The save of this name.")] = None,
    version: Annotated[str | None, Parameter(help="The save of this version.")] = None,
    mode: Mode = None,
    common: Common = Common(),
) -> int:
    """Give a save scores. They count like the trainer's metrics, and no data is copied.

    Example: ckptflow score exp1@5000 mmlu=0.61
    """
    from ckptflow.commands import score as command
    from ckptflow.rules.selection import Selection

    flags = Selection(step=step, attempt=attempt, checkpoint=checkpoint, version=version)
    if files:  # a pattern that the shell has expanded leaves all but its first file in `scores`
        if given := [word for word in scores if re.fullmatch(r"[^=]+=[-+\d.,e]+", word)]:
            raise UsageError(f"Give either --from or scores such as {given[0]}.")
        result = command.score_from(common.workspace(), run, flags, [*files, *scores], mode)
    else:
        result = command.score(common.workspace(), run, flags, command.parse_scores(scores), mode)
    lines = (
        f"{row.name} of {result.run}: {some(f'{name}={figure(v)}' for name, v in values.items())}"
        for row, values in result.saves[-_SAVES_SHOWN:]
    )
    earlier = len(result.saves[:-_SAVES_SHOWN])
    rest = [f"Scored {count(earlier, 'earlier save')}, and:"] if earlier else []
    common.answer(result.summary(), *rest, *lines, *map(str, result.omissions))
    return 0


def ack(
    run: Runs,
    /,
    *,
    kind: Annotated[
        list[str] | None,
        Parameter(metavar="KIND", help="Only findings of this kind. May be repeated."),
    ] = None,
    common: Common = Common(),
) -> int:
    """Close the findings that you have dealt with. A new occurrence opens again.

    It changes no save: a bad one stays bad, and a damaged one stays damaged.

    Example: ckptflow ack exp1 --kind timestamp_gap
    """
    from ckptflow.cli.output.summary import exit_status
    from ckptflow.commands import ack as command
    from ckptflow.commands.rows import finding_rows

    runs, errors = command.ack(common.workspace(), run, kind or ())
    if common.json:
        closed = [row for each in runs for row in finding_rows(each.run, each.closed)]
        left_open = [
            finding_rows(each.run, [finding])[0] | {"reason": reason}
            for each in runs
            for finding, reason in each.left_open
        ]
        print_json({"closed": closed, "left_open": left_open, "errors": list(map(str, errors))})
        return exit_status(errors)
    for each in runs:
        if kinds := Counter(finding.kind for finding in each.closed):
            which = some(f"{number:,} {name}" for name, number in kinds.items())
            print(printable(f"{each.run}: closed {count(len(each.closed), 'finding')} ({which})."))
        if "bad_values" in kinds:
            print("  The bad saves stay bad: none of them is resumed from.")
        for finding, reason in each.left_open:
            print(printable(f"{each.run}: {finding.kind} stays open, since {reason}"))
    if not (errors or any(each.closed or each.left_open for each in runs)):
        print(printable(f"{run} has no open finding{' of that kind' if kind else ''}."))
    return exit_status(errors)
