"""What every flow run has in common: its workspace, its log, its artifact and how it fails."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckptflow.config.loading import load_settings
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.flows.parameters import as_list
from ckptflow.lifecycle.parse import Pass
from ckptflow.lifecycle.workspace import Workspace
from ckptflow.model.history import Finding
from ckptflow.tasks.artifacts import publish
from ckptflow.tasks.events import release_state_events
from ckptflow.tasks.logs import logging_to_prefect
from ckptflow.tasks.progress import with_artifacts
from ckptflow.tasks.sdk import runtime
from ckptflow.text import printable, some


@dataclass(slots=True)
class Job:
    workspace: Workspace
    on_temporary_server: bool = False
    exact_sources: Sequence[str] | None = None  # parameters cannot carry names that are not UTF-8
    work: Pass | None = None  # its errors fail the flow run
    report: list[str] = field(default_factory=list)  # the sections of the artifact

    def sources(self, given: Sequence[str | Path] | str | Path | None) -> list[str]:
        if self.exact_sources is not None:
            return list(self.exact_sources)
        sources, tables = as_list(given), self.workspace.settings.sources
        if not runtime.deployment.id:
            return sources
        # A folder that happens to lie in the process's directory must not pass for a config key.
        return [tables[s].path if s in tables and os.path.lexists(s) else s for s in sources]


# The command line sets it, for what no parameter can carry: flags, progress bars, the whole result.
PREPARED_JOB: ContextVar[Job | None] = ContextVar("prepared_job", default=None)


@contextmanager
def open_job(
    config: str | Path | None, archive: str | Path | None, catalog: str | Path | None, **flags: Any
) -> Iterator[Job]:
    job = PREPARED_JOB.get()
    release_state_events()
    try:
        with logging_to_prefect():
            if job is None:
                locations = {"archive": archive, "catalog": catalog}
                given = {name: require_absolute(name, v) for name, v in locations.items() if v}
                job = Job(Workspace(load_settings(config, **given, **flags)))
            job.workspace.flow_run_id = runtime.flow_run.id
            job.workspace.meter = with_artifacts(job.workspace.meter)
            yield job
    except (CkptflowError, OSError) as error:
        publish(job.report if job else [], [error])
        raise _failure([error]) from None
    except Exception as error:
        publish(job.report if job else [], [error])
        raise
    errors = job.work.errors if job.work else []
    publish(job.report, errors)
    if errors:
        raise _failure(errors)


def _failure(errors: Sequence[CkptflowError | OSError]) -> CkptflowError:
    """One error for all, with a message that the Prefect API can store."""
    message = printable(some(errors, 5))
    first = errors[0]
    if isinstance(first, CkptflowError) and str(first) == message:
        return first
    return (UsageError if all(isinstance(e, UsageError) for e in errors) else CkptflowError)(
        message
    )


def require_absolute(parameter: str, location: str | Path) -> str:
    """A worker runs a flow in a temporary folder, and deletes whatever was written there."""
    text = os.path.expanduser(location)
    if runtime.deployment.id and "://" not in text and not os.path.isabs(text):
        raise UsageError(f"{parameter}: {text} is a relative path. Give a deployment a full one.")
    return text


def plain_findings(findings: Sequence[tuple[str, Finding]]) -> list[dict[str, Any]]:
    columns = ("name", "step", "kind", "severity", "message")
    return [{"run": run} | {name: getattr(f, name) for name in columns} for run, f in findings]
