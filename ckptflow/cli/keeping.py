"""The commands that keep checkpoints safe, but for `exec` and `watch`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    Common,
    DataDocs,
    Duration,
    FailOn,
    Files,
    LeftOut,
    Name,
    NodeOption,
    Share,
    Sources,
    Storage,
    Transfer,
    node_of,
)
from ckptflow.cli.output.terminal import print_json, styled
from ckptflow.text import count, human_size


def run(
    *sources: Sources,
    name: Name = None,
    direct: Annotated[bool, Parameter(help="Run the same stages without Prefect.")] = False,
    fail_on: FailOn = None,
    storage: Storage = Storage(),
    data_docs: DataDocs = None,
    allow_same_disk: Annotated[
        bool,
        Parameter(help="Prune by policy though the archive is on the same disk or in memory."),
    ] = False,
    transfer: Transfer = Transfer(),
    files: Files = Files(),
    common: Common = Common(),
) -> int:
    """Parse, validate, archive and catalog checkpoints, then apply the config's policies.

    Example: ckptflow run /scratch/runs --archive s3://team-checkpoints/llm
    """
    from ckptflow.cli.output.summary import conclude

    flags = {"fail_on": fail_on, "data_docs": data_docs, "allow_same_disk": allow_same_disk or None}
    workspace = common.workspace(storage, transfer, files, **flags)
    if direct:
        from ckptflow.commands.run import run_pass
        from ckptflow.expectations.stage import validate
        from ckptflow.watching.helpers import WithHelpers

        with WithHelpers(workspace) as steps:
            result = run_pass(workspace, sources, name, validate=validate, steps=steps)
    else:
        from ckptflow.cli.with_prefect import run_with_prefect

        result = run_with_prefect(workspace, sources, name)
    return conclude(result, as_json=common.json, fail_on=workspace.settings.fail_on or "never")


def check(
    *sources: Sources,
    name: Name = None,
    deep: Annotated[bool, Parameter(help="Read every byte: CRCs and tensor values.")] = False,
    fail_on: FailOn = None,
    data_docs: DataDocs = None,
    left_out: LeftOut = False,
    files: Files = Files(),
    common: Common = Common(),
) -> int:
    """Parse and validate only; write nothing.

    Example: ckptflow check /scratch/runs/exp1 --deep
    """
    from ckptflow.cli.output.summary import conclude
    from ckptflow.commands import check as command
    from ckptflow.expectations.stage import validate

    # Only the flag makes `check` write Data Docs, never the config.
    workspace = common.workspace(files, fail_on=fail_on, data_docs=data_docs or "")
    result = command.check(workspace, sources, name, validate=validate, deep=deep)
    level = workspace.settings.fail_on or "error"
    return conclude(
        result, as_json=common.json, fail_on=level, archives=False, list_left_out=left_out
    )


def archive(
    *sources: Sources,
    name: Name = None,
    node: NodeOption = None,
    wait: Annotated[Duration, Parameter(help="Wait this long for a save being written.")] = None,
    storage: Storage = Storage(),
    transfer: Transfer = Transfer(),
    files: Files = Files(),
    common: Common = Common(),
) -> int:
    """Check files and upload, for a job's exit hook. Exit 3 unless the newest save is stored.

    Example: trap 'ckptflow archive "$OUT" --name exp1 --wait 2m' EXIT
    """
    from ckptflow.cli.output.summary import conclude
    from ckptflow.commands import archive as command

    workspace = common.workspace(storage, transfer, files)
    if this := node_of(node):
        from ckptflow.cli.output.parts import print_archived_part
        from ckptflow.commands import nodes

        part = nodes.archive(workspace, nodes.one_folder(sources), name, this, wait or 0)
        return print_archived_part(part, this, common.json, workspace.settings.commands)
    result = command.archive(workspace, sources, name, wait or 0, with_rows=common.json)
    return conclude(result, as_json=common.json, fail_on="never")


def verify(
    *runs: Annotated[str, Parameter(help="Runs, trees or patterns; else all.")],
    deep: Annotated[bool, Parameter(help="Read every byte.")] = False,
    sample: Annotated[
        Share,
        Parameter(help="Also read a share such as 1%, going on from where the last sample ended."),
    ] = None,
    fail_on: FailOn = None,
    transfer: Transfer = Transfer(),
    common: Common = Common(),
) -> int:
    """Check the archive against its manifests. The next pass repairs what is still on disk.

    Example: ckptflow verify exp1 --deep
    """
    from ckptflow.cli.output.summary import exit_status, print_findings, print_where_to_look
    from ckptflow.commands import verify as command
    from ckptflow.commands.rows import finding_rows

    workspace = common.workspace(transfer, fail_on=fail_on)
    result = command.verify(workspace, runs, deep=deep, sample=sample)
    if common.json:
        rows = [row for each in result.runs for row in finding_rows(each.run, each.findings)]
        summaries, errors = [each.summary() for each in result.runs], list(map(str, result.errors))
        print_json({"runs": summaries, "findings": rows, "errors": errors})
    for each in [] if common.json else result.runs:
        amount = f"{count(each.versions, 'version')}, {count(each.objects, 'object')}"
        amount += f", {human_size(each.size)}"
        amount += "" if each.sampled is None else f", {human_size(each.sampled)} sampled"
        print(f"{styled(each.run, 'title')}: {amount}: {each.verdict}")
        print_findings(each.findings, limit=None)
        print_where_to_look(workspace.settings.commands, each.run, each.findings)
    findings = [finding for _, finding in result.findings]
    return exit_status(result.errors, findings, workspace.settings.fail_on or "error")
