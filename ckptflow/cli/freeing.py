"""The commands that free space."""

from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    Apply,
    Common,
    Name,
    NodeOption,
    Period,
    Rules,
    Run,
    Runs,
    Save,
    Size,
    Sources,
    Transfer,
    Which,
    Whole,
    node_of,
)
from ckptflow.errors import UsageError
from ckptflow.settings import Settings, Slim


def prune(
    *sources: Sources,
    apply: Apply = False,
    name: Name = None,
    node: NodeOption = None,
    max_size: Annotated[
        Size, Parameter(help="Delete the oldest, across runs, until all take at most this.")
    ] = None,
    min_free: Annotated[
        Size, Parameter(help="Delete the oldest, across runs, until the disk has this free.")
    ] = None,
    finished: Annotated[
        bool, Parameter(help="Delete every save of the runs that are finished and archived.")
    ] = False,
    allow_same_disk: Annotated[
        bool, Parameter(help="Delete though the archive is on the same disk or in memory.")
    ] = False,
    rules: Rules = Rules(),
    transfer: Transfer = Transfer(),
    common: Common = Common(),
) -> int:
    """Delete archived checkpoints from the local disk.

    Example: ckptflow prune /scratch/runs/exp1 --keep-last 3 --apply
    """
    from ckptflow.cli.output.plans import print_plans
    from ckptflow.commands.retention import retain_sources
    from ckptflow.pipeline.prune import Pruning
    from ckptflow.pipeline.retain import Policies

    def choose(settings: Settings) -> Policies:
        policy = Pruning.of(rules.policy(settings.prune, max_size=max_size, min_free=min_free))
        return Policies(replace(policy, finished=finished), is_metric_typed=bool(rules.metric))

    workspace = common.workspace(transfer, allow_same_disk=allow_same_disk or None)
    if this := node_of(node):
        from ckptflow.commands import nodes

        result = nodes.prune(workspace, nodes.one_folder(sources), name, this, choose, apply)
    else:
        result = retain_sources(workspace, sources, name, choose, apply=apply)
    return print_plans(result, apply, common.json, workspace.settings.commands)


def expire(
    run: Runs,
    /,
    *,
    apply: Apply = False,
    grace: Annotated[
        Period, Parameter(help="Mark versions first, and delete those marked this long ago.")
    ] = None,
    rules: Rules = Rules(),
    common: Common = Common(),
) -> int:
    """Delete versions from the archive. Whatever is still on disk stays.

    Example: ckptflow expire exp1 --keep-every 10000 --keep-best 2 --metric eval_loss --apply
    """
    from ckptflow.cli.output.plans import print_plans
    from ckptflow.commands.retention import retain_archived
    from ckptflow.pipeline.retain import Policies

    def choose(settings: Settings) -> Policies:
        policy = rules.policy(settings.expire, grace=grace)
        return Policies(expire=policy, is_metric_typed=bool(rules.metric))

    workspace = common.workspace()
    result = retain_archived(workspace, run, choose, apply=apply)
    return print_plans(result, apply, common.json, workspace.settings.commands)


def slim(
    run: Runs,
    /,
    *,
    keep_full: Annotated[
        Whole, Parameter(help="The newest N resumable saves keep their optimizer state.")
    ] = None,
    apply: Apply = False,
    common: Common = Common(),
) -> int:
    """Drop the optimizer state of older archived saves. Their weights stay.

    A slimmed save can be restored, but not resumed from. Saves that are on disk are left whole.

    Example: ckptflow slim exp1 --keep-full 3 --apply
    """
    from ckptflow.cli.output.plans import print_plans
    from ckptflow.commands.retention import retain_archived
    from ckptflow.pipeline.retain import Policies

    def choose(settings: Settings) -> Policies:
        if rule := Slim(keep_full=keep_full) if keep_full else settings.slim:
            return Policies(slim=rule)
        raise UsageError("Say with --keep-full N how many of the newest saves stay resumable.")

    if keep_full is not None and keep_full < 1:
        raise UsageError(f"--keep-full must be at least 1, not {keep_full}.")
    workspace = common.workspace()
    result = retain_archived(workspace, run, choose, apply=apply)
    return print_plans(result, apply, common.json, workspace.settings.commands)


Checkpoint = Annotated[str | None, Parameter(help="Short for --checkpoint.", show=False)]


def pin(
    run: Save,
    name: Checkpoint = None,
    /,
    *,
    as_: Annotated[
        str | None,
        Parameter(name="--as", metavar="NAME", help="Name it, for RUN@NAME. A name in use moves."),
    ] = None,
    which: Which = Which(),
    common: Common = Common(),
) -> int:
    """Exempt a save from prune and expire, and give it a name.

    Example: ckptflow pin exp1@5000 --as prod
    """
    return _set_pin(run, name, which, common, as_, True)


def unpin(
    run: Save, name: Checkpoint = None, /, *, which: Which = Which(), common: Common = Common()
) -> int:
    """Take a save's pin and names off. RUN@NAME takes only that name off, with its own pin.

    Example: ckptflow unpin exp1@5000
    """
    return _set_pin(run, name, which, common, None, False)


def _set_pin(
    save: str, checkpoint: str | None, which: Which, common: Common, name: str | None, pinned: bool
) -> int:
    from ckptflow.commands.pin import set_pin
    from ckptflow.rules.selection import Selection

    flags = Selection(**vars(replace(which, checkpoint=checkpoint) if checkpoint else which))
    run, rows, names, before = set_pin(common.workspace(), save, flags, pinned, name)
    versions = [{"name": row.name, "version": row.id} for row in rows]
    lines = [
        f"{'Pinned' if pinned else 'Still pinned:' if row.pinned else 'Unpinned'} {row.name} "
        f"(version {row.id})."
        for row in rows
    ]
    moved = f", and no longer {before.name}" if before else ""
    meaning = f"is {rows[0].name}{moved}" if pinned else "names no save now"
    lines += [f"{run}@{each} {meaning}." for each in names]
    as_json = {"run": run, "pinned": rows[0].pinned, "versions": versions, "names": names}
    common.answer(as_json, *lines)
    return 0


def forget(run: Run, /, *, apply: Apply = False, common: Common = Common()) -> int:
    """Delete a run from the archive and the catalog, for good. Its folder stays as it is.

    Example: ckptflow forget exp1 --apply
    """
    from ckptflow.cli.output.forgetting import print_forgetting
    from ckptflow.commands import forget as command

    workspace = common.workspace()
    print_forgetting(command.forget(workspace, run, apply=apply), workspace, common.json)
    return 0
