"""Fills a run folder from the archive."""

import warnings
from functools import partial
from typing import Any

from ckptflow.commands import restore as command
from ckptflow.flows.job import conclude, job, open_workspace, require_absolute
from ckptflow.flows.parameters import Line, Location, offer_first
from ckptflow.model.checkpoints import Mode
from ckptflow.rules.selection import Selection
from ckptflow.tasks.artifacts import restored_section
from ckptflow.tasks.sdk import flow
from ckptflow.tasks.stages import Tasks

# Prefect checks the parameters with a pydantic model, whose own `copy` it never calls.
warnings.filterwarnings("ignore", 'Field name "copy" in "RestoreModel" shadows', UserWarning)


@flow(persist_result=False)
def restore(
    run: Line,
    to: Location,
    step: int | None = None,
    attempt: int | None = None,
    checkpoint: Line | None = None,
    version: Line | None = None,
    best: Line | None = None,
    mode: Mode | None = None,
    rank: int | None = None,
    weights_only: bool = False,
    everything: bool = False,
    force: bool = False,
    archive: Location | None = None,
    catalog: Location | None = None,
    config: Location | None = None,
    copy: bool = False,
) -> dict[str, Any]:
    """Fetch a copy of a checkpoint, or fill a run folder to resume from.

    Unless one is chosen, it takes the latest checkpoint and the trainer's best.

    Args:
        run: The run's name, as `ckptflow status` shows it. RUN@STEP, RUN@NAME and RUN@latest also
            choose the save. Without copy, RUN@STEP rolls the run back, as step does.
        to: The folder to fill, as an absolute path on the machine that runs the flow.
        step: The save at this step. Without copy, this rolls the run back to it.
        attempt: With step; else the newest attempt.
        checkpoint: The save of this name.
        version: With checkpoint; else the newest version.
        best: The best save by this metric.
        mode: With best: whether low or high is better.
        rank: Whose path to return, in a per-rank run.
        weights_only: Only weights, config and tokenizer.
        everything: Also the newest version of every other name.
        force: Replace a checkpoint of other content.
        archive: An absolute path or a bucket's URI; else the config's.
        catalog: An absolute path or a bucket's URI; else the config's, else ARCHIVE/catalog.
        config: The absolute path of a ckptflow.toml.
        copy: A plain copy, to evaluate or to look at: it changes nothing about the run. Leave it
            off only to resume training from the folder.
    """
    with job():
        workspace = open_workspace(config, archive, catalog)
        folder = require_absolute("to", to)
        selection = Selection(
            step=step, attempt=attempt, checkpoint=checkpoint, version=version, best=best, mode=mode
        )
        fill = partial(command.restore, workspace, run, folder, selection, rank=rank, copy=copy)
        fill = partial(fill, weights_only=weights_only, everything=everything, force=force)
        restored = Tasks(workspace).call("restore", run, fill)
    conclude([restored_section(restored)])
    names = [row.name for row in restored.checkpoints]
    return {"run": restored.run, "path": str(restored.path), "restored": names}


offer_first(restore, "copy")
