"""How `prune` and `expire` print their plans."""

from ckptflow.cli.output.columns import padded, width_of
from ckptflow.cli.output.plan_summary import print_plan_summary
from ckptflow.cli.output.summary import exit_status
from ckptflow.cli.output.terminal import print_json, styled
from ckptflow.commands.retention import Plan, Plans
from ckptflow.model.command_lines import CommandLines
from ckptflow.text import count, figure, human_size, human_time, printable


def print_plans(result: Plans, as_json: bool, commands: CommandLines) -> int:
    plans = result.plans
    sizes = [(p, d.version.size or 0) for p in plans for d in p.decisions if not d.keep]
    freed = sum(size for plan, size in sizes if plan.frees_space)
    if as_json:
        rows = [
            {"run": plan.run, "name": row.name, "version": row.id, "step": row.save.step}
            | {"size_bytes": row.size, "action": "keep" if keep else "delete", "reason": reason}
            | {"goes_after": plan.goes_after(row.id)}
            | plan.facts_of(row)
            for plan in plans
            for row, keep, reason in plan.decisions
        ]
        errors = list(map(str, result.errors))
        print_json(
            {"applied": result.applied, "plan": rows, "freed_bytes": freed, "errors": errors}
        )
        return exit_status(result.errors)
    for plan in plans:
        _print_plan(plan)
    print_plan_summary(plans)
    dropped = [each.version for plan in plans for each in plan.decisions if not each.keep]
    amount = f"{count(len(dropped), 'checkpoint')}, {human_size(sum(v.size or 0 for v in dropped))}"
    if plans and result.applied:
        print(f"Deleted {amount}.")
    elif plans:
        print(f"Would delete {amount}; --apply does it." if dropped else "Nothing to delete.")
    if not all(plan.frees_space for plan in plans):
        print(
            f"That frees {human_size(freed)}: the bucket is versioned, and keeps deleted data "
            "until a lifecycle rule expires noncurrent versions. "
            f"{commands.hint('doctor')} looks for one."
        )
    if due := [at for plan in plans for at in plan.due.values()]:
        marked = "Marked" if result.applied else "Marked, or to be marked by --apply"
        print(
            f"{marked}: {count(len(due), 'checkpoint')}, still restorable. The first goes when "
            f"these rules are applied after {human_time(min(due))}."
        )
    return exit_status(result.errors)


def _print_plan(plan: Plan) -> None:
    """Every version that the rules judged, and so also the best, the pinned and the last good."""
    print(styled(plan.run, "title"))
    metric = plan.best and plan.best.metric
    lines = []
    for row, _, _ in plan.decisions:
        facts = plan.facts_of(row)
        value = [f"{printable(metric)} {figure(facts['metric_value'])}"] if metric else []
        about = [
            f"version {row.id[:8]}",
            f"attempt {row.attempt}",
            row.health or "not read",
            *value,
        ]
        lines.append([printable(row.name), f"{human_size(row.size or 0):>8}", *about])
    widths = [min(max(map(width_of, cells)), 44) for cells in zip(*lines, strict=True)]
    for (row, keep, reason), cells in zip(plan.decisions, lines, strict=True):
        action = styled("keep  ", "good") if keep else styled("delete", "warning")
        action = styled("mark  ", "warning") if row.id in plan.due else action
        mark = "[best] " if plan.best and plan.best.version == row.id else ""
        print(f"  {action} {'  '.join(map(padded, cells, widths))}  {mark}{printable(reason)}")
