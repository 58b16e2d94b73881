"""`on_bad = "stop"`: `resume` passes over no bad save that a person has not seen."""

import math
from collections.abc import Iterable

from ckptflow.errors import CkptflowError
from ckptflow.lifecycle.catalog import catalog_if_possible
from ckptflow.lifecycle.fetch import record_restore
from ckptflow.model.versions import Group, Version
from ckptflow.runs.state import RunState


def stop_at_bad_saves(state: RunState, group: Group) -> None:
    """Unless a person has seen them, and rejected them or rolled the run back."""
    history = state.history
    if history.choice.why == "rollback":
        return
    newer = (v for v in history.versions if v.job == group[0].job and v.turn > group[0].turn)
    stop_at_any_bad(state, newer, group[0].name)


def stop_at_any_bad(state: RunState, rows: Iterable[Version], instead: str) -> None:
    name = state.run.name
    newest_of_name = {row.name: row for row in rows if row.is_bad}
    bad = [row for row in newest_of_name.values() if not row.diagnosis.is_decided]
    if first := min(bad, key=lambda row: row.save.step or math.inf, default=None):
        step = first.save.step
        which = {"checkpoint": first.name} if step is None else {"from_step": step}
        reject = state.run.settings.commands.line("reject", name, **which)
        # So that `reject` knows the saves, even if they were never archived.
        if state.here and record_restore(state, []):
            catalog_if_possible(state.run)
        raise CkptflowError(
            f'{first.name} of {name} is bad ({first.diagnosis.reason}), and on_bad is "stop". '
            f"To go on from {instead}: {reject}"
        )
