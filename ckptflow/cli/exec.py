"""`ckptflow exec` and `ckptflow watch`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    COMMON,
    FILES,
    STORAGE,
    TRANSFER,
    Common,
    Duration,
    Files,
    Fresh,
    Name,
    NodeOption,
    Rank,
    Sources,
    Storage,
    Transfer,
    node_of,
)

if TYPE_CHECKING:
    from ckptflow.watching.work import Work

Wait = Annotated[
    Duration, Parameter(help="At the end, wait this long for the store or for a save (90s).")
]
_WAIT = 90.0


def exec(
    folder: Annotated[
        str, Parameter(help="The folder or s3:// prefix that the trainer saves into.")
    ],
    /,
    *command: Annotated[str, Parameter(help="After --. {checkpoint} is the path to resume from.")],
    name: Name = None,
    node: NodeOption = None,
    restarts: Annotated[int, Parameter(help="Resume this many times after a crash (0).")] = 0,
    fresh: Fresh = False,
    rank: Rank = None,
    wait: Wait = None,
    storage: Storage = STORAGE,
    transfer: Transfer = TRANSFER,
    files: Files = FILES,
    common: Common = COMMON,
) -> int:
    """Resume a job, run it, and archive each save as it appears. Exits as the command does.

    On a first start, an argument with {checkpoint} is dropped, and so is its flag.

    Exit 3 if the command succeeded but its newest save is not stored.

    Example: ckptflow exec out --name exp1 -- python train.py --resume {checkpoint}
    """
    import os
    import signal

    from ckptflow.cli.output.restored import say_what_came
    from ckptflow.cli.output.terminal import complain, progress_meter
    from ckptflow.commands.resume import resume
    from ckptflow.errors import UsageError
    from ckptflow.runs.workspace import Workspace
    from ckptflow.sources.uris import as_location, is_uri
    from ckptflow.watching.supervisor import Supervisor

    if not command:
        raise UsageError("Give the job's command last, after --, as in: -- python train.py")
    if restarts < 0:
        raise UsageError(f"--restarts must be at least 0, not {restarts}.")
    # Absolute, so that it cannot be taken for the name of a source in the config.
    folder = as_location(folder or ".")
    source = folder if is_uri(folder) else os.path.abspath(folder)
    work = _work([source], name, node, storage, transfer, files, common)

    def find_checkpoint() -> Path | str | None:
        workspace = Workspace(work.settings, meter=progress_meter)
        restored = resume(workspace, folder, name, rank, fresh=fresh, node=work.node)
        say_what_came(restored)
        return restored.path

    supervisor = Supervisor(work, find_checkpoint, _WAIT if wait is None else wait)
    status, failures = supervisor.run(command, restarts)
    for failure in failures:
        complain(failure.message)
    if status == -signal.SIGINT:  # only then does a shell stop its script too
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return 128 - status if status < 0 else status


def watch(
    *sources: Sources,
    name: Name = None,
    node: NodeOption = None,
    wait: Wait = None,
    storage: Storage = STORAGE,
    transfer: Transfer = TRANSFER,
    files: Files = FILES,
    common: Common = COMMON,
) -> int:
    """Archive each save as it appears, then validate, catalog, alert and apply the policies.

    It runs until SIGTERM or Ctrl-C. Exit 3 if a run's newest save is not stored then.

    Example: ckptflow watch /scratch/runs --archive s3://team-checkpoints/llm
    """
    from ckptflow.cli.output.terminal import complain
    from ckptflow.watching import sidecar

    work = _work(list(sources), name, node, storage, transfer, files, common)
    failures = sidecar.watch(work, _WAIT if wait is None else wait)
    for failure in failures:
        complain(failure.message)
    return max((failure.exit_status for failure in failures), default=0)


def _work(
    sources: list[str],
    name: str | None,
    node: str | None,
    storage: Storage,
    transfer: Transfer,
    files: Files,
    common: Common,
) -> "Work":
    from ckptflow.errors import UsageError
    from ckptflow.expectations.stage import validate
    from ckptflow.installed import has_libraries
    from ckptflow.watching.work import Work

    if common.json:
        status = common.settings().commands.hint("status", json=True)
        raise UsageError(f"This command prints no JSON. {status} shows the runs.")
    settings = common.settings(**vars(transfer), **vars(storage), **files.flags())
    suite = validate if has_libraries("suite") else None
    if this := node_of(node):
        from ckptflow.nodes.member import folder_of_a_host
        from ckptflow.sources.uris import as_location, is_uri
        from ckptflow.watching.node_work import NodeWork

        for uri in filter(is_uri, map(as_location, sources)):
            folder_of_a_host(settings, uri)  # refuses it now, rather than at each look
        return NodeWork(settings, sources, name, suite, node=this)
    return Work(settings, sources, name, suite)
