"""`ckptflow exec` and `ckptflow watch`."""

import signal
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    Common,
    Duration,
    Files,
    Folder,
    Fresh,
    Name,
    NodeOption,
    Rank,
    Sources,
    Storage,
    Transfer,
    WeightsOnly,
    node_of,
)
from ckptflow.cli.output.terminal import complain, progress_meter
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.model.placeholders import literal
from ckptflow.model.starts import Maker
from ckptflow.sources.uris import absolute, as_location, is_uri
from ckptflow.text import some

if TYPE_CHECKING:
    from ckptflow.pipeline.fetch import Restored
    from ckptflow.watching.work import Work

Wait = Annotated[
    Duration, Parameter(help="At the end, wait this long for the job, and for the store (90s).")
]
OnResume = Annotated[
    list[str] | None,
    Parameter(
        allow_leading_hyphen=True,
        metavar="WORDS",
        help="Added to the command only if there is a save, as in '--resume {checkpoint}'.",
    ),
]
_WAIT = 90.0


@Parameter(name="*", group="Common options")
@dataclass(frozen=True, kw_only=True)
class _WithoutJson(Common):
    json: Annotated[bool, Parameter(show=False)] = False  # known, so that it can be refused


def exec(
    folder: Folder,
    /,
    *command: Annotated[str, Parameter(help="The training command, after --.")],
    name: Name = None,
    node: NodeOption = None,
    from_: Annotated[
        str | None,
        Parameter(name="--from", metavar="SAVE", help="Start a new run from RUN@STEP: a fork."),
    ] = None,
    on_resume: OnResume = None,
    restarts: Annotated[
        int, Parameter(help="Resume this many times after a crash, a NaN or a hang (0).")
    ] = 0,
    save_timeout: Annotated[
        Duration, Parameter(help="Stop a job that has not saved for this long.")
    ] = None,
    fresh: Fresh = False,
    weights_only: WeightsOnly = False,
    take_over: Annotated[
        bool, Parameter(help="Go on with a run that another user's command has made.")
    ] = False,
    rank: Rank = None,
    wait: Wait = None,
    storage: Storage = Storage(),
    transfer: Transfer = Transfer(),
    files: Files = Files(),
    common: _WithoutJson = _WithoutJson(),
) -> int:
    """Resume a job, run it, and archive each save as it appears. Exits as the command does.

    {checkpoint} and {step} stand for the save to resume from. A first start drops that argument.

    Exit 3 if the job had to be stopped, or if it succeeded but its last save is bad or not stored.

    Example: ckptflow exec out --name exp1 -- python train.py --resume {checkpoint}
    """
    from ckptflow.cli.output.restored import say_what_came
    from ckptflow.commands.resume import resume
    from ckptflow.runs.privacy import objection_to_saving
    from ckptflow.runs.search import require_usable
    from ckptflow.watching.admission import Admission
    from ckptflow.watching.arguments import Arguments
    from ckptflow.watching.supervisor import Limits, Supervisor

    arguments = Arguments.parse(command, on_resume or ())
    if restarts < 0:
        raise UsageError(f"--restarts must be at least 0, not {restarts}.")
    if save_timeout == 0:
        raise UsageError("--save-timeout must be longer than 0s.")
    # Absolute, so that it cannot be taken for the name of a source in the config.
    source = literal(absolute(folder := folder or "."))
    work = _work([source], name, node, common, storage, transfer, files)

    require_usable(name)
    admission = Admission(work, absolute(folder), arguments.digest, take_over=take_over)

    def find_checkpoint(by: Maker, before: frozenset[str]) -> "Restored":
        workspace = work.workspace(meter=progress_meter, admit=admission.admit)
        restored = resume(
            workspace,
            folder,
            name,
            rank,
            fresh=fresh,
            weights_only=weights_only,
            finds_its_saves=not arguments.names_the_save,
            node=work.node and work.node._replace(is_renumbered=arguments.renumbers_hosts),
            before=before,
            launch=admission.launch(by, workspace.now()),
            parent=from_,
            takes_a_path=arguments.names_the_path,
        )
        if restored.in_the_way and not arguments.names_the_save:
            raise CkptflowError(
                f"The job would find {some(restored.in_the_way)}, which cannot be set aside in a "
                "bucket. Tell it where to resume with {checkpoint} or {step}, or remove those."
            )
        if objection := objection_to_saving(workspace, restored.run, absolute(folder)):
            raise CkptflowError(objection)
        say_what_came(restored)
        return restored

    limits = Limits(restarts, _WAIT if wait is None else wait, save_timeout)
    status, failures = Supervisor(work, admission, find_checkpoint, limits).run(arguments)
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
    storage: Storage = Storage(),
    transfer: Transfer = Transfer(),
    files: Files = Files(),
    common: _WithoutJson = _WithoutJson(),
) -> int:
    """Archive each save as it appears, then validate, catalog, alert and apply the policies.

    It runs until SIGTERM or Ctrl-C. Exit 3 if a run's newest save is not stored then.

    Example: ckptflow watch /scratch/runs --archive s3://team-checkpoints/llm
    """
    from ckptflow.watching import sidecar

    work = _work(list(sources), name, node, common, storage, transfer, files)
    failures = sidecar.watch(work, _WAIT if wait is None else wait)
    for failure in failures:
        complain(failure.message)
    return max((failure.exit_status for failure in failures), default=0)


def _work(
    sources: list[str], name: str | None, node: str | None, common: Common, *groups: object
) -> "Work":
    from ckptflow.expectations.stage import validate
    from ckptflow.watching.work import Work

    if common.json:
        status = common.settings().commands.hint("status", json=True)
        raise UsageError(f"This command prints no JSON. {status} shows the runs.")
    settings = common.settings(*groups)
    if this := node_of(node):
        from ckptflow.hosts.member import folder_of_a_host
        from ckptflow.watching.node_work import NodeWork

        sources = list(map(as_location, sources))
        for uri in filter(is_uri, sources):
            folder_of_a_host(settings, uri, this)  # refuses it now, rather than at each look
        return NodeWork(settings, sources, name, validate, node=this)
    return Work(settings, sources, name, validate)
