"""Gives saves scores, from any machine. They are records in the archive, beside the manifests."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

from ckptflow.errors import CkptflowError, UsageError, one_error
from ckptflow.model.checkpoints import Mode
from ckptflow.model.labels import is_a_metrics_name
from ckptflow.model.logs import Omission, Omissions
from ckptflow.model.versions import Version
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.pipeline.scores import with_new_scores
from ckptflow.rules.logs.joining import join
from ckptflow.rules.selection import Selection, on_record
from ckptflow.runs.loading import load, refreshed, scanned_again
from ckptflow.runs.logs import logs_at, open_logs
from ckptflow.runs.opening import open_run
from ckptflow.runs.saves import save_in
from ckptflow.runs.workspace import Workspace
from ckptflow.text import some


@dataclass(frozen=True, slots=True)
class Scored:
    run: str
    saves: Sequence[tuple[Version, Mapping[str, float]]]
    omissions: Sequence[Omission] = ()

    def summary(self) -> dict[str, Any]:
        saves = [
            {"name": row.name, "version": row.id, "step": row.step, "scores": dict(values)}
            for row, values in self.saves
        ]
        omissions = [
            {"metrics": [*each.metrics], "rows": [*each.rows], "reason": each.why}
            for each in self.omissions
        ]
        return {"run": self.run, "scored": saves, "not_joined": omissions}


def parse_scores(words: Iterable[str]) -> dict[str, str]:
    scores: dict[str, str] = {}
    for word in words:
        name, _, value = (part.strip() for part in word.rpartition("="))
        if not name:
            raise UsageError(f"{word!r} is no score. Write it as NAME=VALUE, such as mmlu=0.61.")
        if scores.setdefault(name, value) != value:
            raise UsageError(f"{name} is given twice, as {scores[name]} and as {value}.")
    return scores


def score(
    workspace: Workspace,
    given: str,
    flags: Selection,
    scores: Mapping[str, SupportsFloat | str],
    mode: Mode | None = None,
) -> Scored:
    values = {_name(name): _number(name, value) for name, value in scores.items()}
    if not values:
        raise UsageError("Give at least one score, such as mmlu=0.61.")
    _require_a_mode(mode)
    registry = workspace.require_archive()
    name, selection = save_in(registry, given, flags)
    if not selection.is_given:
        raise UsageError(f"Say which save, as in {name}@latest or with --step N.")
    run = open_run(workspace, registry, name)
    with workspace.lock(name) as lock:
        state = load(scanned_again(run))
        saves = [(on_record(name, state.history, selection, run.settings.commands)[0], values)]
        lock.check()
        write_catalog(with_new_scores(state, saves, mode=mode), lock)
    return Scored(name, saves)


def score_from(
    workspace: Workspace,
    given: str,
    flags: Selection,
    files: Sequence[str],
    mode: Mode | None = None,
) -> Scored:
    """If one save is named, only that is scored, and rows need not say that they are about it."""
    _require_a_mode(mode)
    found, registry = logs_at(files, workspace.settings), workspace.require_archive()
    name, selection = save_in(registry, given, flags)
    state, only = load(open_run(workspace, registry, name)), None
    if selection.is_given:
        only = on_record(name, state.history, selection, state.run.settings.commands)[0]
    omissions, errors = Omissions(), list[CkptflowError]()
    logs = open_logs(found, omissions, errors, needs_key=not only)
    saves = join(name, state.history, logs, omissions, only=only)
    if errors:
        raise one_error(errors)
    if not saves:
        what = f"{only.name} of {name}" if only else f"a save of {name}"
        said = f"No row of {some(files, 3)} joins {what}."
        why = [*map(str, omissions)] or ["It has no row with a number, or none for that save."]
        raise UsageError("\n".join([said, *why]))
    if mode and len(metrics := {metric for _, values in saves for metric in values}) > 1:
        raise UsageError(f"A mode is for one metric, and the file has {some(sorted(metrics))}.")
    with workspace.lock(name) as lock:
        state = refreshed(state)
        rows = [(row, values) for old, values in saves if (row := state.history.version(old.id))]
        lock.check()
        write_catalog(with_new_scores(state, rows, mode=mode), lock)
    return Scored(name, rows, list(omissions))


def _require_a_mode(mode: object) -> None:
    if mode not in (None, "min", "max"):
        raise UsageError(f"The mode must be min or max, not {mode!r}.")


def _name(name: object) -> str:
    if not (isinstance(name, str) and is_a_metrics_name(name)):
        raise UsageError(f"{name!r} cannot name a score. Use a short text, such as mmlu.")
    return name.strip()


def _number(name: str, value: SupportsFloat | str) -> float:
    if isinstance(value, str) and re.fullmatch(r"[-+]?(?:0,\d+|\d+,(?:\d\d?|\d{4,}))", value):
        value = value.replace(",", ".")  # it cannot be a separator of thousands
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise UsageError(f"{name}: {value!r} is not a number. Write it like 0.61.") from None
