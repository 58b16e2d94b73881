"""How `prune`, `expire` and `slim` print their plans."""

from ckptflow.cli.output.plan_summary import print_plan_summary
from ckptflow.cli.output.summary import exit_status
from ckptflow.cli.output.terminal import print_json, styled
from ckptflow.commands.retention import Plans
from ckptflow.model.command_lines import CommandLines
from ckptflow.text import count, human_size, human_time, printable


def print_plans(result: Plans, as_json: bool, commands: CommandLines) -> int:
    plans = result.plans
    freed = sum(plan.freed for plan in plans)
    if as_json:
        rows = [
            {"run": plan.run, "name": row.name, "version": row.id, "step": row.save.step}
            | {"size_bytes": row.size, "action": plan.action(keep), "reason": reason}
            | {"goes_after": plan.goes_after(row.id)}
            for plan in plans
            for row, keep, reason in plan.decisions
        ]
        errors = list(map(str, result.errors))
        print_json(
            {"applied": result.applied, "plan": rows, "freed_bytes": freed, "errors": errors}
        )
        return exit_status(result.errors)
    for plan in plans:
        print(styled(plan.run, "title"))
        width = min(max((len(each.version.name) for each in plan.decisions), default=0), 44)
        for row, keep, reason in plan.decisions:
            action = (
                styled("keep  ", "good") if keep else styled(f"{plan.action(keep):6}", "warning")
            )
            action = styled("mark  ", "warning") if row.id in plan.due else action
            size = human_size((row.size or 0) if keep else plan.size_of(row))
            print(f"  {action} {printable(row.name):{width}} {size:>8}  {printable(reason)}")
    print_plan_summary(plans)
    _print_total(result)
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


def _print_total(result: Plans) -> None:
    if not (plans := result.plans):
        return
    sizes = [plan.size_of(d.version) for plan in plans for d in plan.decisions if not d.keep]
    amount = f"{count(len(sizes), 'checkpoint')}, {human_size(sum(sizes))}"
    verb, done = ("slim", "Slimmed") if plans[0].policy == "slim" else ("delete", "Deleted")
    if verb == "slim":
        amount = amount.replace(", ", " by ")
    if all(plan.frees_space for plan in plans) and (freed := sum(p.freed for p in plans)) != sum(
        sizes
    ):
        amount += f" ({human_size(freed)} as stored)"
    if result.applied:
        print(f"{done} {amount}.")
    else:
        print(f"Would {verb} {amount}; --apply does it." if sizes else f"Nothing to {verb}.")
