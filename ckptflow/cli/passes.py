"""Commands that read sources: run, check, archive and latest."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    COMMON,
    TRANSFER,
    Common,
    Duration,
    FailOn,
    Name,
    Rank,
    Sources,
    Transfer,
)

StorageClass = Annotated[str | None, Parameter(help="For the data on S3, such as STANDARD_IA.")]
DataDocs = Annotated[str | None, Parameter(help="Write Great Expectations' Data Docs here.")]


def run(
    *sources: Sources,
    name: Name = None,
    direct: Annotated[bool, Parameter(help="Run the same stages without Prefect.")] = False,
    fail_on: FailOn = None,
    storage_class: StorageClass = None,
    data_docs: DataDocs = None,
    allow_same_disk: Annotated[
        bool, Parameter(help="Let a policy prune though the archive is on the same file system.")
    ] = False,
    transfer: Transfer = TRANSFER,
    common: Common = COMMON,
) -> int:
    """Parse, validate, archive and catalog checkpoints, then apply the config's policies.

    Example: ckptflow run /scratch/runs --archive s3://team-checkpoints/llm
    """
    from ckptflow.cli.output.summary import conclude

    workspace = common.workspace(
        transfer,
        fail_on=fail_on,
        storage_class=storage_class,
        data_docs=data_docs,
        allow_same_disk=allow_same_disk or None,
    )
    if direct:
        from ckptflow.cli.direct import run_direct

        work = run_direct(workspace, sources, name)
    else:
        from ckptflow.cli.with_prefect import run_with_prefect

        work = run_with_prefect(workspace, sources, name)
    return conclude(work, as_json=common.json, fail_on=workspace.settings.fail_on or "never")


def check(
    *sources: Sources,
    name: Name = None,
    deep: Annotated[bool, Parameter(help="Read every byte against the formats' CRCs.")] = False,
    fail_on: FailOn = None,
    data_docs: DataDocs = None,
    common: Common = COMMON,
) -> int:
    """Parse and validate only; write nothing.

    Example: ckptflow check /scratch/runs/exp1 --deep
    """
    from ckptflow.cli.output.summary import conclude
    from ckptflow.expectations.stage import validate
    from ckptflow.lifecycle.parse import parse

    # Only the flag makes `check` write Data Docs, never the config.
    workspace = common.workspace(fail_on=fail_on, data_docs=data_docs or "")
    work = parse(workspace, sources, name, purpose="look", deep=deep)
    validate(work)
    level = workspace.settings.fail_on or "error"
    return conclude(work, as_json=common.json, fail_on=level, archives=False)


def archive(
    *sources: Sources,
    name: Name = None,
    wait: Annotated[Duration, Parameter(help="Wait this long for a save being written.")] = None,
    storage_class: StorageClass = None,
    transfer: Transfer = TRANSFER,
    common: Common = COMMON,
) -> int:
    """Check files and upload, for a job's exit hook. Exit 3 unless the newest save is stored.

    Example: trap 'ckptflow archive "$OUT" --name exp1 --wait 2m' EXIT
    """
    from ckptflow.cli.output.summary import conclude
    from ckptflow.lifecycle.exit_hook import archive_now

    workspace = common.workspace(transfer, storage_class=storage_class)
    work = archive_now(workspace, sources, name, wait or 0)
    return conclude(work, as_json=common.json, fail_on="never")


def latest(
    source: Annotated[Path, Parameter(help="A run folder.")],
    /,
    *,
    rank: Rank = None,
    common: Common = COMMON,
) -> int:
    """Print the path to resume from. Exit 1 if nothing was saved, 3 if no save can be resumed.

    Example: python train.py --resume "$(ckptflow latest /scratch/runs/exp1)"
    """
    from ckptflow.cli.output.terminal import complain, print_json, print_path
    from ckptflow.lifecycle.latest import latest_path

    path = latest_path(source, common.settings(), rank)
    if common.json:
        print_json({"path": path})
    elif path:
        print_path(path)
    if path is None:
        complain(f"Nothing was ever saved in {source}.", "info")
    return int(path is None)
