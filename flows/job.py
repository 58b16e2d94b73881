"""What every flow run has in common: its workspace, its log, its artifact and how it fails."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptflow.config.loading import load_settings
from ckptflow.errors import CkptflowError, UsageError, one_error
from ckptflow.flows.parameters import as_list
from ckptflow.model.findings import Finding
from ckptflow.pipeline.results import PassResult
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL
from ckptflow.sources.uris import as_location, is_uri
from ckptflow.tasks.artifacts import advice_section, findings_section, publish, runs_section
from ckptflow.tasks.logs import logging_to_prefect
from ckptflow.tasks.prefect_internals import release_state_events
from ckptflow.tasks.progress import with_artifacts
from ckptflow.tasks.sdk import runtime
from ckptflow.tasks.wording import reword


def open_workspace(
    config: str | Path | None, archive: str | Path | None, catalog: str | Path | None, **flags: Any
) -> Workspace:
    locations = {"archive": archive, "catalog": catalog}
    given = {name: require_absolute(name, value) for name, value in locations.items() if value}
    return in_this_flow_run(Workspace(load_settings(config, **given, **flags)))


def in_this_flow_run(workspace: Workspace) -> Workspace:
    meter = with_artifacts(workspace.meter)
    return replace(workspace, meter=meter, flow_run_id=runtime.flow_run.id)


def sources_of(workspace: Workspace, given: Sequence[str | Path] | str | Path | None) -> list[str]:
    sources, tables = as_list(given), workspace.settings.sources
    if not runtime.deployment.id:
        return sources
    # A folder that happens to lie in the process's directory must not pass for a config key.
    return [tables[s].path if s in tables and kind_at(LOCAL, s) else s for s in sources]


@contextmanager
def job() -> Iterator[None]:
    """Logs go to the flow run, and an error that ends it goes into its artifact."""
    release_state_events()
    try:
        with logging_to_prefect():
            yield
    except (CkptflowError, OSError) as error:
        reword(error)
        publish([], [error])
        raise one_error([error]) from None
    except Exception as error:
        publish([], [error])
        raise


def conclude(sections: Sequence[str], errors: Sequence[CkptflowError] = ()) -> None:
    """Leave the artifact. Any error fails the flow run."""
    for error in errors:
        reword(error)
    publish(sections, errors)
    if errors:
        raise one_error(errors)


def pass_concluded(result: PassResult) -> dict[str, Any]:
    advice = advice_section(run.adviser for run in result.runs)
    conclude([findings_section(result.findings), advice, runs_section(result.runs)], result.errors)
    runs = [run.summary() for run in result.runs]
    return {"runs": runs, "findings": plain_findings(result.findings)}


def require_absolute(parameter: str, location: str | Path) -> str:
    """A worker runs a flow in a temporary folder, and deletes whatever was written there."""
    text = os.fspath(location)
    parsed = as_location(text, f"`{parameter}`", is_target=True)
    if runtime.deployment.id and not (is_uri(parsed) or os.path.isabs(parsed)):
        raise UsageError(f"`{parameter}` must be an absolute path, and {text} is not.")
    return text


def plain_findings(findings: Sequence[tuple[str, Finding]]) -> list[dict[str, Any]]:
    columns = ("name", "step", "kind", "severity", "message")
    return [{"run": run} | {name: getattr(f, name) for name in columns} for run, f in findings]
