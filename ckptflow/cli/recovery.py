"""Commands that read the archive back: restore, resume, verify and rebuild."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    COMMON,
    TRANSFER,
    WHICH,
    Common,
    FailOn,
    Name,
    Rank,
    Transfer,
    Which,
)

if TYPE_CHECKING:
    from ckptflow.lifecycle.restoring import Restored


def restore(
    run: Annotated[str, Parameter(help="The run's name, as `status` shows it.")],
    /,
    *,
    to: Annotated[Path, Parameter(help="The run folder to fill.")],
    weights_only: Annotated[bool, Parameter(help="Only weights, config and tokenizer.")] = False,
    everything: Annotated[
        bool, Parameter(name="--all", help="Also the newest version of every other name.")
    ] = False,
    force: Annotated[bool, Parameter(help="Replace a checkpoint of other content.")] = False,
    rank: Rank = None,
    which: Which = WHICH,
    transfer: Transfer = TRANSFER,
    common: Common = COMMON,
) -> int:
    """Fill a run folder with the latest and the trainer's best; print the path to resume from.

    With --step it is a rollback: that save is the latest until the run saves again.

    Example: ckptflow restore exp1 --to /scratch/runs/exp1
    """
    from ckptflow.history.selection import Selection
    from ckptflow.lifecycle import restoring

    restored = restoring.restore(
        common.workspace(transfer),
        run,
        to,
        Selection(**vars(which)),
        weights_only=weights_only,
        everything=everything,
        force=force,
        rank=rank,
    )
    return _print_restored(restored, common.json)


def resume(
    folder: Annotated[Path, Parameter(help="The folder that the trainer saves into.")],
    /,
    *,
    name: Name = None,
    rank: Rank = None,
    transfer: Transfer = TRANSFER,
    common: Common = COMMON,
) -> int:
    """Print the path to resume from, restoring it first if the archive has a newer one.

    Prints nothing for a run that never saved. Exit 3 rather than a silent start from scratch.

    Example: C=$(ckptflow resume "$OUT" --name exp1)
    """
    from ckptflow.lifecycle import resuming

    restored = resuming.resume(common.workspace(transfer), folder, name, rank)
    return _print_restored(restored, common.json)


def _print_restored(restored: "Restored", as_json: bool) -> int:
    from ckptflow.cli.output.terminal import complain, print_json, print_path
    from ckptflow.text import human_size, some

    names = [row.name for row in restored.checkpoints]
    if names:
        size = human_size(sum(row.size or 0 for row in restored.checkpoints))
        complain(f"Restored {some(names, 4)} of {restored.run} ({size}).", "info")
    if as_json:
        print_json({"run": restored.run, "path": restored.path, "restored": names})
    elif restored.path:
        print_path(restored.path)
    return 0


def verify(
    *runs: Annotated[str, Parameter(help="The runs to verify; else all.")],
    deep: Annotated[bool, Parameter(help="Read every byte.")] = False,
    fail_on: FailOn = None,
    transfer: Transfer = TRANSFER,
    common: Common = COMMON,
) -> int:
    """Check the archive against its manifests. The next pass repairs what is still on disk.

    Example: ckptflow verify exp1 --deep
    """
    from ckptflow.cli.output.summary import exit_status, print_findings
    from ckptflow.cli.output.terminal import print_json, styled
    from ckptflow.lifecycle.outcome import finding_rows
    from ckptflow.lifecycle.verifying import open_for_verifying, verify_run
    from ckptflow.text import count, human_size

    workspace = common.workspace(transfer, fail_on=fail_on)
    results = [(run, verify_run(run, deep=deep)) for run in open_for_verifying(workspace, runs)]
    if common.json:
        print_json(
            {
                "runs": [
                    {"run": run.name, "versions": r.versions, "objects": r.objects, "bytes": r.size}
                    for run, r in results
                ],
                "findings": [
                    row for run, r in results for row in finding_rows(run.name, r.findings)
                ],
                "errors": [str(error) for run, _ in results for error in run.errors],
            }
        )
    for run, result in [] if common.json else results:
        verdict = "damaged" if result.findings else "not finished" if run.errors else "sound"
        amount = f"{count(result.versions, 'version')}, {count(result.objects, 'object')}"
        print(f"{styled(run.name, 'title')}: {amount}, {human_size(result.size)}: {verdict}")
        print_findings(result.findings, limit=None)
    return exit_status(
        [error for run, _ in results for error in run.errors],
        [finding for _, result in results for finding in result.findings],
        workspace.settings.fail_on or "error",
    )


def rebuild(*, common: Common = COMMON) -> int:
    """Recreate the catalog from the archive. Rows that can still be read are kept.

    Example: ckptflow rebuild --archive s3://team-checkpoints/llm
    """
    from ckptflow.cli.output.summary import conclude
    from ckptflow.expectations.stage import validate
    from ckptflow.lifecycle.cataloging import catalog_run
    from ckptflow.lifecycle.rebuilding import reload_archive

    work = reload_archive(common.workspace())
    validate(work)
    for run in work.runs:
        catalog_run(run)
    return conclude(work, as_json=common.json, fail_on="never")
