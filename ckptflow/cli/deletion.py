"""Commands that decide what stays: prune, expire, pin, unpin and finish."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    COMMON,
    RULES,
    TRANSFER,
    WHICH,
    Common,
    Name,
    Rules,
    Sources,
    Transfer,
    Which,
)

if TYPE_CHECKING:
    from ckptflow.errors import CkptflowError
    from ckptflow.history.retention import Decision

Apply = Annotated[bool, Parameter(help="Delete. Without it, only the plan is printed.")]
Run = Annotated[str, Parameter(help="The run's name, as `status` shows it.")]
Checkpoint = Annotated[str | None, Parameter(help="Short for --checkpoint.", show=False)]


def prune(
    *sources: Sources,
    apply: Apply = False,
    name: Name = None,
    allow_same_disk: Annotated[
        bool, Parameter(help="Delete though the archive is on the same file system.")
    ] = False,
    rules: Rules = RULES,
    transfer: Transfer = TRANSFER,
    common: Common = COMMON,
) -> int:
    """Delete archived checkpoints from the local disk.

    Example: ckptflow prune /scratch/runs/exp1 --keep-last 3 --apply
    """
    from ckptflow.cli.output.terminal import complain
    from ckptflow.errors import UsageError
    from ckptflow.lifecycle.parse import parse
    from ckptflow.lifecycle.pruning import plan_prune, refuse_same_disk
    from ckptflow.lifecycle.retaining import apply_policy

    workspace = common.workspace(transfer, allow_same_disk=allow_same_disk or None)
    work = parse(workspace, sources, name, purpose="upload" if apply else "look")
    plans = {}
    for run in work.changed:
        policy = rules.policy(run.settings.prune)
        with run.guarded():
            if apply:
                plans[run.name] = apply_policy(run, "prune", policy)
                continue
            plans[run.name] = plan_prune(run, policy)
            try:
                if not all(decision.keep for decision in plans[run.name]):
                    refuse_same_disk(run, policy)
            except UsageError as refusal:
                complain(f"--apply would be refused. {refusal}", "warning")
    return _print_plans(plans, work.errors, applied=apply, as_json=common.json)


def expire(
    run: Run, /, *, apply: Apply = False, rules: Rules = RULES, common: Common = COMMON
) -> int:
    """Delete versions from the archive. Whatever is still on disk stays.

    Example: ckptflow expire exp1 --keep-every 10000 --keep-best 2 --metric eval_loss --apply
    """
    from ckptflow.lifecycle.expiring import plan_expiry
    from ckptflow.lifecycle.opening import open_run
    from ckptflow.lifecycle.retaining import apply_policy

    workspace = common.workspace()
    work = open_run(workspace, workspace.require_archive(), run)
    policy = rules.policy(work.settings.expire)
    if apply:
        decisions = apply_policy(work, "expire", policy)
    else:
        work.load()
        decisions = plan_expiry(work, policy)
    return _print_plans({run: decisions}, work.errors, applied=apply, as_json=common.json)


def _print_plans(
    plans: "dict[str, list[Decision]]",
    errors: "list[CkptflowError]",
    *,
    applied: bool,
    as_json: bool,
) -> int:
    from ckptflow.cli.output.summary import exit_status
    from ckptflow.cli.output.terminal import print_json, styled
    from ckptflow.text import count, human_size, printable

    if as_json:
        rows = [
            {"run": run, "name": row.name, "version": row.id, "step": row.save.step}
            | {"size_bytes": row.size, "action": "keep" if keep else "delete", "reason": reason}
            for run, decisions in plans.items()
            for row, keep, reason in decisions
        ]
        print_json({"applied": applied, "plan": rows, "errors": list(map(str, errors))})
        return exit_status(errors)
    dropped = [each.version for plan in plans.values() for each in plan if not each.keep]
    for run, decisions in plans.items():
        print(styled(run, "title"))
        width = min(max((len(each.version.name) for each in decisions), default=0), 44)
        for row, keep, reason in decisions:
            action = styled("keep  ", "good") if keep else styled("delete", "warning")
            size = human_size(row.size or 0)
            print(f"  {action} {printable(row.name):{width}} {size:>8}  {printable(reason)}")
    amount = f"{count(len(dropped), 'checkpoint')}, {human_size(sum(v.size or 0 for v in dropped))}"
    if plans and applied:
        print(f"Deleted {amount}.")
    elif plans:
        print(f"Would delete {amount}; --apply does it." if dropped else "Nothing to delete.")
    return exit_status(errors)


def pin(
    run: Run, name: Checkpoint = None, /, *, which: Which = WHICH, common: Common = COMMON
) -> int:
    """Exempt a version from prune and expire.

    Example: ckptflow pin exp1 --step 5000
    """
    return _set_pin(run, name, which, common, pinned=True)


def unpin(
    run: Run, name: Checkpoint = None, /, *, which: Which = WHICH, common: Common = COMMON
) -> int:
    """Take a pin off.

    Example: ckptflow unpin exp1 --checkpoint checkpoint-5000
    """
    return _set_pin(run, name, which, common, pinned=False)


def _set_pin(run: str, name: str | None, which: Which, common: Common, *, pinned: bool) -> int:
    from ckptflow.cli.output.terminal import print_json
    from ckptflow.errors import UsageError
    from ckptflow.history.selection import Selection
    from ckptflow.lifecycle.marking import set_pin
    from ckptflow.text import printable

    selection = Selection(**vars(replace(which, checkpoint=name) if name else which))
    if selection.is_default:
        raise UsageError("Say which checkpoint, with --step, --checkpoint or --best.")
    rows = set_pin(common.workspace(), run, selection, pinned)
    if common.json:
        versions = [{"name": row.name, "version": row.id} for row in rows]
        print_json({"run": run, "pinned": pinned, "versions": versions})
    for row in [] if common.json else rows:
        print(printable(f"{'Pinned' if pinned else 'Unpinned'} {row.name} (version {row.id})."))
    return 0


def finish(
    run: Run,
    /,
    *,
    gone: Annotated[
        bool, Parameter(help="Its folder was deleted too: nothing is on disk.")
    ] = False,
    common: Common = COMMON,
) -> int:
    """Mark a run as finished, so that it does not count as stalled until it saves again.

    Example: ckptflow finish exp1
    """
    from ckptflow.cli.output.terminal import print_json
    from ckptflow.lifecycle import marking
    from ckptflow.text import printable

    marking.finish(common.workspace(), run, gone=gone)
    if common.json:
        print_json({"run": run, "finished": True, "gone": gone})
    else:
        print(printable(f"{run} is marked as finished."))
    return 0
