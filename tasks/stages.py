"""The stages as Prefect tasks. A run with nothing to do gets no task."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePath
from typing import Literal

from ckptflow.expectations import stage as suite
from ckptflow.history.retention import Decision
from ckptflow.lifecycle import parse as parsing
from ckptflow.lifecycle.archiving import archive_run
from ckptflow.lifecycle.cataloging import catalog_run
from ckptflow.lifecycle.expiring import plan_expiry
from ckptflow.lifecycle.parse import Pass, Purpose
from ckptflow.lifecycle.pruning import plan_prune
from ckptflow.lifecycle.restoring import Restored
from ckptflow.lifecycle.retaining import apply_policy, needs_retention, retain_run
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.verifying import Verified, verify_run
from ckptflow.lifecycle.workspace import Workspace
from ckptflow.settings import Policy
from ckptflow.tasks.running import as_run_task, as_task, asset_of
from ckptflow.tasks.sdk import Asset
from ckptflow.text import count, some


def _archive_of(workspace: Workspace) -> Asset:
    return asset_of(workspace.archive, "archive")


def parse(
    workspace: Workspace, sources: Sequence[str], name: str | None = None, purpose: Purpose = "pass"
) -> Pass:
    subject = some([PurePath(*PurePath(source).parts[-2:]) for source in sources], 3)
    action = partial(parsing.parse, workspace, sources, name, purpose=purpose)
    return as_task("parse", subject, workspace, action)


def validate(work: Pass) -> None:
    if work.changed:
        subject = count(len(work.changed), "run")
        as_task("validate", subject, work.workspace, partial(suite.validate, work))


def archive(run: RunWork) -> None:
    if run.is_loaded:
        as_run_task("archive", run, archive_run, writes=_archive_of(run.workspace))


def catalog(run: RunWork) -> None:
    if run.is_loaded:
        tables = asset_of(run.workspace.catalog, "catalog")
        as_run_task("catalog", run, catalog_run, writes=tables, reads=[_archive_of(run.workspace)])


def retain(run: RunWork) -> None:
    if needs_retention(run):
        as_run_task("retain", run, retain_run)


def decide(
    run: RunWork, action: Literal["prune", "expire"], policy: Policy | None, *, apply: bool
) -> list[Decision]:
    """One policy's decisions, carried out only with `apply`."""
    if policy is None or run.errors:
        return []

    def stage(run: RunWork) -> list[Decision]:
        with run.guarded():
            if not apply:
                return (plan_prune if action == "prune" else plan_expiry)(run, policy)
            return apply_policy(run, action, policy)
        return []

    return as_run_task(action if apply else f"plan to {action}", run, stage)


def verify(run: RunWork, *, deep: bool) -> Verified:
    return as_run_task("verify", run, partial(verify_run, deep=deep))


def restore(workspace: Workspace, run: str, action: Callable[[], Restored]) -> Restored:
    return as_task("restore", run, workspace, action)
