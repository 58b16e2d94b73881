"""How `prune`, `expire` and `slim` print their plans."""

from collections.abc import Sequence

from ckptflow.cli.output.prose import hanging, print_command, terminal_width
from ckptflow.cli.output.summary import exit_status
from ckptflow.cli.output.tables import Column, lines_of, natural_widths, total_width
from ckptflow.cli.output.terminal import again, print_json, styled
from ckptflow.model.command_lines import CommandLines
from ckptflow.pipeline.results import PassResult, Plan
from ckptflow.text import count, figure, human_size, human_time, printable

_LONG = 20  # lines
_RUNS_SHOWN = 10
_REASON_ROOM = 24  # columns, or the facts about a save get a line of their own


def print_plans(result: PassResult, applied: bool, as_json: bool, commands: CommandLines) -> int:
    plans = result.plans
    freed = sum(plan.freed for plan in plans)
    if as_json:
        rows = [
            {"run": plan.run, "name": row.name, "version": row.id, "step": row.step}
            | {"size_bytes": row.size, "action": plan.action(keep), "reason": reason}
            | {"goes_after": plan.goes_after(row.id)}
            | plan.facts_of(row)
            for plan in plans
            for row, keep, reason in plan.decisions
        ]
        errors = list(map(str, result.errors))
        print_json({"applied": applied, "plan": rows, "freed_bytes": freed, "errors": errors})
        return exit_status(result.errors)
    for plan in plans:
        _print_plan(plan)
    _print_summary(plans)
    _print_total(plans, applied)
    if waiting := [plan.to_archive for plan in plans if plan.to_archive]:
        others = f", and likewise for {count(len(waiting) - 1, 'other run')}" * (len(waiting) > 1)
        print_command(
            f"Saves that are not archived always stay. To archive them{others}", waiting[0]
        )
    if not all(plan.frees_space for plan in plans):
        print(
            f"That frees {human_size(freed)}: the bucket is versioned, and keeps deleted data "
            "until a lifecycle rule expires noncurrent versions. "
            f"{commands.hint('doctor')} looks for one."
        )
    if due := [at for plan in plans for at in plan.due.values()]:
        marked = "Marked" if applied else "Marked, or to be marked by --apply"
        print(
            f"{marked}: {count(len(due), 'checkpoint')}, still restorable. The first goes when "
            f"these rules are applied after {human_time(min(due))}."
        )
    return exit_status(result.errors)


def _print_total(plans: list[Plan], applied: bool) -> None:
    if not plans:
        return
    sizes = _losses(plans)
    is_slim, freed = plans[0].policy == "slim", sum(plan.freed for plan in plans)
    verb, done, by = ("slim", "Slimmed", " by") if is_slim else ("delete", "Deleted", ",")
    amount = f"{count(len(sizes), 'checkpoint')}{by} {human_size(sum(sizes))}"
    if freed != sum(sizes) and all(plan.frees_space for plan in plans):
        amount += f" ({human_size(freed)} as stored)"
    if applied:
        print(f"{done} {amount}.")
    elif sizes:
        print(f"Would {verb} {amount}. To do it: {again('--apply')}")
    else:
        print(f"Nothing to {verb}.")


def _print_plan(plan: Plan) -> None:
    """Every version that the rules judged, and so also the best, the pinned and the last good."""
    print(styled(plan.run, "title"))
    metric = plan.best and plan.best.metric
    lines = []
    for row, keep, _ in plan.decisions:
        size = (row.size or 0) if keep else plan.size_of(row)
        facts = plan.facts_of(row)
        value = [f"{printable(metric)} {figure(facts['metric_value'])}"] if metric else []
        about = [f"version {row.id[:8]}", f"attempt {row.attempt}", row.health or "not read"]
        lines.append([printable(row.name), human_size(size), *about, *value])
    if not lines:
        return
    table = [Column("", cells, right=at == 1) for at, cells in enumerate(zip(*lines, strict=True))]
    room = terminal_width()
    is_narrow = room and total_width([7, *natural_widths(table), _REASON_ROOM]) > room
    laid_out = zip(plan.decisions, lines_of(table[:2]), lines_of(table[2:]), strict=True)
    for (row, keep, reason), name, details in laid_out:
        action = "mark" if row.id in plan.due else plan.action(keep)
        mark = "[best] " if plan.best and plan.best.version == row.id else ""
        head = f"  {action:6} {name}{'' if is_narrow else details}"
        line = hanging(head, mark + printable(reason), room)
        print(line.replace(action, styled(action, "good" if action == "keep" else "warning"), 1))
        if is_narrow:
            print(styled(f"{'':11}{details.rstrip()}", "info"))


def _print_summary(plans: Sequence[Plan]) -> None:
    """Of a plan that is too long to take in. The runs that lose the most come first."""
    runs: dict[str, list[Plan]] = {}
    for plan in plans:
        runs.setdefault(plan.run, []).append(plan)
    if len(runs) < 2 and sum(len(plan.decisions) for plan in plans) < _LONG:
        return
    print(styled(f"Summary of {count(len(runs), 'run')}: {_in_short(plans)}", "title"))
    names = sorted(runs, key=lambda run: (-sum(_losses(runs[run])), run))
    shown, rest = names[:_RUNS_SHOWN] if len(runs) > 1 else [], names[_RUNS_SHOWN:]
    column = Column("", list(map(printable, shown)), right=False)
    for run, line in zip(shown, lines_of([column]), strict=True):
        print(f"  {line}{_in_short(runs[run])}")
    if rest:
        print(f"  and {len(rest):,} more: {_in_short([p for run in rest for p in runs[run]])}")


def _losses(plans: Sequence[Plan]) -> list[int]:
    return [
        plan.size_of(each.version) for plan in plans for each in plan.decisions if not each.keep
    ]


def _in_short(plans: Sequence[Plan]) -> str:
    kept = [each.version.size or 0 for plan in plans for each in plan.decisions if each.keep]
    lost = _losses(plans)
    return (
        f"keep {len(kept):,} ({human_size(sum(kept))}), "
        f"{plans[0].action(keep=False)} {len(lost):,} ({human_size(sum(lost))})"
    )
