"""Fills a run folder from the archive."""

from functools import partial
from pathlib import Path
from typing import Any

from ckptflow.commands import restore as command
from ckptflow.flows.job import conclude, job, open_workspace, require_absolute
from ckptflow.flows.parameters import Location
from ckptflow.history.selection import Selection
from ckptflow.settings import Mode
from ckptflow.tasks.artifacts import restored_section
from ckptflow.tasks.sdk import flow
from ckptflow.tasks.stages import Tasks


@flow(persist_result=False)
def restore(
    run: str,
    to: Location,
    step: int | None = None,
    attempt: int | None = None,
    checkpoint: str | None = None,
    version: str | None = None,
    best: str | None = None,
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
    """Fill a run folder with the latest checkpoint and the trainer's best, or with a chosen one.

    Args:
        run: The run's name, as `ckptflow status` shows it.
        to: The run folder to fill.
        step: The save at this step. It is the latest until the run saves again.
        attempt: With step; else the newest attempt.
        checkpoint: The save of this name.
        version: With checkpoint; else the newest version.
        best: The best save by this metric.
        mode: With best: whether low or high is better.
        rank: Whose path to return, in a per-rank run.
        weights_only: Only weights, config and tokenizer.
        everything: Also the newest version of every other name.
        force: Replace a checkpoint of other content.
        archive: A folder or s3://bucket/prefix; else the config's.
        catalog: A folder or s3://bucket/prefix; else the config's, else ARCHIVE/catalog.
        config: The path of a ckptflow.toml.
        copy: Only fetch the files, and change nothing about the run.
    """
    with job():
        workspace = open_workspace(config, archive, catalog)
        folder = Path(require_absolute("to", to))
        selection = Selection(
            step=step, attempt=attempt, checkpoint=checkpoint, version=version, best=best, mode=mode
        )
        fill = partial(command.restore, workspace, run, folder, selection, rank=rank, copy=copy)
        fill = partial(fill, weights_only=weights_only, everything=everything, force=force)
        restored = Tasks(workspace).call("restore", run, fill)
    conclude([restored_section(restored)])
    names = [row.name for row in restored.checkpoints]
    return {"run": run, "path": str(restored.path), "restored": names}
