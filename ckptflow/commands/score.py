"""Gives saves scores, from any machine. They are records in the archive, beside the manifests."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

from ckptflow.errors import UsageError
from ckptflow.model.checkpoints import Mode
from ckptflow.model.versions import Version
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.pipeline.scores import with_new_scores
from ckptflow.rules.selection import Selection, on_record
from ckptflow.runs.loading import load, scanned_again
from ckptflow.runs.opening import open_run
from ckptflow.runs.saves import save_in
from ckptflow.runs.workspace import Workspace
from ckptflow.text import is_printable

_LONGEST_NAME = 200


@dataclass(frozen=True, slots=True)
class Scored:
    run: str
    saves: Sequence[tuple[Version, Mapping[str, float]]]

    def summary(self) -> dict[str, Any]:
        saves = [
            {"name": row.name, "version": row.id, "step": row.step, "scores": dict(values)}
            for row, values in self.saves
        ]
        return {"run": self.run, "scored": saves}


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
    if mode not in (None, "min", "max"):
        raise UsageError(f"The mode must be min or max, not {mode!r}.")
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


def _name(name: object) -> str:
    if not (isinstance(name, str) and name.strip() and is_printable(name)) or name[_LONGEST_NAME:]:
        raise UsageError(f"{name!r} cannot name a score. Use a short text, such as mmlu.")
    return name.strip()


def _number(name: str, value: SupportsFloat | str) -> float:
    if isinstance(value, str) and re.fullmatch(r"[-+]?(?:0,\d+|\d+,(?:\d\d?|\d{4,}))", value):
        value = value.replace(",", ".")  # it cannot be a separator of thousands
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise UsageError(f"{name}: {value!r} is not a number. Write it like 0.61.") from None
