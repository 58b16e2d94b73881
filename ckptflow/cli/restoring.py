"""The commands that get checkpoints back."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    Common,
    Folder,
    Fresh,
    Name,
    NodeOption,
    Rank,
    Save,
    Transfer,
    WeightsOnly,
    Which,
    node_of,
)
from ckptflow.cli.output.terminal import complain, print_json, print_path


def latest(
    source: Annotated[str, Parameter(help="A run folder, or its URI in a bucket.")],
    /,
    *,
    rank: Rank = None,
    deep: Annotated[bool, Parameter(help="Changes nothing: a save is always read first.")] = False,
    common: Common = Common(),
) -> int:
    """Print the path to resume from. Exit 1 if nothing was saved, 3 if no save can be resumed.

    Example: C=$(ckptflow latest /scratch/runs/exp1) || exit
    """
    from ckptflow.commands import latest as command

    path = command.latest(source or ".", common.settings(), rank)
    if common.json:
        print_json({"path": path})
    elif path:
        print_path(path)
    if path is None:
        complain(f"Nothing was ever saved in {source}.", "info")
    return int(path is None)


def resume(
    folder: Folder,
    /,
    *,
    name: Name = None,
    node: NodeOption = None,
    fresh: Fresh = False,
    weights_only: WeightsOnly = False,
    rank: Rank = None,
    transfer: Transfer = Transfer(),
    common: Common = Common(),
) -> int:
    """Print the path to resume from, restoring it first if the archive has a newer one.

    Prints nothing for a run that never saved. Exit 3 rather than a silent start from scratch.

    Example: C=$(ckptflow resume "$OUT" --name exp1) || exit
    """
    from ckptflow.cli.output.restored import print_restored
    from ckptflow.commands import resume as command
    from ckptflow.log import log
    from ckptflow.runs.privacy import objection_to_saving
    from ckptflow.sources.uris import absolute

    workspace, folder = common.workspace(transfer), folder or "."
    restored = command.resume(
        workspace, folder, name, rank, fresh=fresh, weights_only=weights_only, node=node_of(node)
    )
    if objection := objection_to_saving(workspace, restored.run, absolute(folder)):
        log.warning(objection)
    return print_restored(restored, common.json)


def restore(
    run: Annotated[
        str,
        Parameter(
            help="RUN@STEP, RUN@NAME, or a run's name or former folder; with --best, also a tree "
            "or a pattern."
        ),
    ],
    /,
    *,
    to: Annotated[str, Parameter(help="The run folder to fill.")],
    weights_only: Annotated[bool, Parameter(help="Only weights, config and tokenizer.")] = False,
    everything: Annotated[
        bool, Parameter(name="--all", help="Also the newest version of every other name.")
    ] = False,
    force: Annotated[bool, Parameter(help="Replace a checkpoint of other content.")] = False,
    copy: Annotated[
        bool, Parameter(help="Only fetch the files; change nothing about the run.")
    ] = False,
    rank: Rank = None,
    which: Which = Which(),
    transfer: Transfer = Transfer(),
    common: Common = Common(),
) -> int:
    """Fill a run folder with the latest and the trainer's best; print the path to resume from.

    With a step it is a rollback: that save is the latest even while its job runs. --copy
    fetches it without that.

    Example: ckptflow restore exp1 --to /scratch/runs/exp1
    """
    from ckptflow.cli.output.restored import print_restored
    from ckptflow.commands import restore as command
    from ckptflow.rules.selection import Selection

    restored = command.restore(
        common.workspace(transfer),
        run,
        to,
        Selection(**vars(which)),
        weights_only=weights_only,
        everything=everything,
        force=force,
        rank=rank,
        copy=copy,
    )
    return print_restored(restored, common.json)


def rollback(
    run: Save,
    /,
    *,
    undo: Annotated[bool, Parameter(help="Resume from the newest save again.")] = False,
    which: Which = Which(),
    common: Common = Common(),
) -> int:
    """Make every folder of a run resume from an earlier save, even while its job runs.

    Example: ckptflow rollback exp1@5000
    """
    from ckptflow.commands import rollback as command
    from ckptflow.rules.selection import Selection

    result = command.rollback(common.workspace(), run, Selection(**vars(which)), undo=undo)
    latest = result.latest[0].name if result.latest else None
    run = result.run if "@" in run else run
    lines = [f"{run} is not rolled back. It resumes from {latest or 'no save'}."]
    if result.undo:
        lines = [f"{run} is rolled back to {latest}. The next start goes on from there."]
        lines.append(f"To undo that: {result.undo}")
    common.answer({"run": run, "rolled_back": result.undo is not None, "latest": latest}, *lines)
    return 0


def rebuild(*, common: Common = Common()) -> int:
    """Recreate the catalog from the archive. Rows that can still be read are kept.

    Example: ckptflow rebuild --archive s3://team-checkpoints/llm
    """
    from ckptflow.cli.output.summary import conclude
    from ckptflow.commands import rebuild as command
    from ckptflow.expectations.stage import validate

    result = command.rebuild(common.workspace(), validate=validate)
    return conclude(result, as_json=common.json, fail_on="never")
