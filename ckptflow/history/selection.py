"""Which archived versions a request means."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from ckptflow.errors import CkptflowError, UsageError
from ckptflow.history.latest import newest_group, whole_groups
from ckptflow.history.parts import SaveParts
from ckptflow.history.pointers import archived_pointers, latest_for_folder
from ckptflow.history.ranking import rank_by_metric, require_mode
from ckptflow.history.retention import best_named_by
from ckptflow.model.advice import fetch_a_copy
from ckptflow.model.command_lines import CommandLines, as_hint
from ckptflow.model.history import ArchiveView, History
from ckptflow.model.saves import Mode
from ckptflow.model.versions import Group, Version, fullest_versions
from ckptflow.text import near_names, some


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    step: int | None = None
    attempt: int | None = None
    checkpoint: str | None = None
    version: str | None = None
    best: str | None = None
    mode: Mode | None = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.step, self.checkpoint, self.best)) > 1:
            raise UsageError("Give only one of --step, --checkpoint and --best.")
        if self.attempt is not None and self.step is None:
            raise UsageError("--attempt needs --step.")
        if self.mode is not None and self.best is None:
            raise UsageError("--mode needs --best.")

    @property
    def is_default(self) -> bool:
        return self == Selection()


def select(
    run: str, history: History, archive: ArchiveView, selection: Selection, commands: CommandLines
) -> Group:
    """One save with all its ranks, from what is in the archive."""
    versions = history.versions
    stored = [row for row in versions if row.stored]
    see_why = f"{commands.hint('status', run)} says why, and what to do."
    if not stored:
        raise CkptflowError(f"No checkpoint of {run} is in the archive. {see_why}")
    if selection.checkpoint is not None or selection.version is not None:
        return _with_ranks(versions, _by_name(run, versions, selection))
    if selection.step is not None:
        return _by_step(run, versions, selection.step, selection.attempt)
    sound = fullest_versions(row for row in stored if not (row.damaged or row.is_bad))
    if selection.best is not None:
        mode = require_mode(stored, selection.best, selection.mode)
        ranked = rank_by_metric(sound, selection.best, mode)
        if ranked and math.isfinite(dict(ranked[0].save.metrics)[selection.best]):
            return _with_ranks(versions, ranked[0])
        if ranked:
            raise CkptflowError(
                f"No checkpoint of {run} is the best: {selection.best} is NaN or infinite in all "
                f"that could be restored. {commands.hint('status', run)} lists them."
            )
    elif group := latest_for_folder(
        versions, archive, None, lambda row: row.restorable, archived_pointers
    ) or newest_group(whole_groups(versions, lambda row: row.restorable and not row.is_bad)):
        return group
    if bad := [row for row in stored if row.is_bad]:
        last = bad[-1]
        raise CkptflowError(
            f"No fitting checkpoint of {run} is good: {last.name} is bad ({last.diagnosis.reason})."
            f" {as_hint(fetch_a_copy(commands, run, last.name, last.id))} fetches it all the same."
        )
    raise CkptflowError(f"No fitting checkpoint of {run} is whole in the archive. {see_why}")


def better_but_unfit(
    history: History, selection: Selection, chosen: Version
) -> dict[str, list[Version]]:
    """By reason, the saves that `--best` would have taken by their metric."""
    assert selection.best
    rows = [row for row in history.versions if row is not chosen and _why_unfit(row)]
    mode = require_mode(history.versions, selection.best, selection.mode)
    ranked = rank_by_metric([*rows, chosen], selection.best, mode)
    found: dict[str, list[Version]] = {}
    for row in takewhile(lambda row: row is not chosen, ranked):
        found.setdefault(_why_unfit(row), []).append(row)
    return found


def _why_unfit(row: Version) -> str:
    if row.is_bad:
        return "bad, whatever the metric" if row.stored else ""
    if row.stored:
        return "better, but damaged in the archive" if row.damaged else ""
    if row.expired_at:
        return "better, but expired"
    return "better, but not archived" if row.on_disk and row.status == "complete" else ""


def _by_name(run: str, versions: Sequence[Version], selection: Selection) -> Version:
    name = selection.checkpoint and (selection.checkpoint.rstrip("/") or selection.checkpoint)
    named = [row for row in versions if name in (None, row.name)]
    if not named:
        hint = near_names(name or "", {row.name for row in versions if row.stored})
        raise UsageError(f"{run} has no checkpoint {name!r}. {hint}")
    chosen = [row for row in named if row.id.startswith(selection.version or "")]
    if not chosen or (selection.version and len(chosen) > 1):
        raise UsageError(
            f"{selection.version!r} is not one version of {name or run}. "
            f"Versions: {some(row.id for row in reversed(named))}."
        )
    return fullest_versions(_require_stored(run, chosen))[-1]


def _require_stored(run: str, rows: list[Version]) -> list[Version]:
    stored = [row for row in rows if row.restorable] or [row for row in rows if row.stored]
    if not stored:
        why = "has expired from" if rows[-1].expired_at else f"is {rows[-1].status} and is not in"
        raise UsageError(f"{rows[-1].name} of {run} {why} the archive.")
    return stored


def _by_step(run: str, versions: Sequence[Version], step: int, attempt: int | None) -> Group:
    rows = [row for row in versions if row.save.step == step and attempt in (None, row.attempt)]
    if not rows:
        steps = {row.save.step for row in versions if row.stored and row.save.step is not None}
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:5])
        where = run if attempt is None else f"attempt {attempt} of {run}"
        raise UsageError(
            f"{where} has no step {step}. Nearest archived: {some(nearest) or 'none'}."
        )
    wanted = {row.id for row in fullest_versions(_require_stored(run, rows))}
    groups = whole_groups(versions, lambda row: row.id in wanted)
    if not groups:
        raise CkptflowError(f"Step {step} of {run} is not in the archive for every rank.")
    return newest_group([group for group in groups if group[0].can_resume] or groups)


def _with_ranks(versions: Sequence[Version], chosen: Version) -> Group:
    """The chosen version first, so that its path is the one printed."""
    if chosen.save.rank is None:
        return [chosen]
    groups = whole_groups(versions, lambda row: row.stored and row.save.step == chosen.save.step)
    group = next((group for group in groups if any(row is chosen for row in group)), [])
    return [chosen, *(row for row in group if row is not chosen)]


def companions(history: History, group: Group) -> list[Version]:
    """The other parts of the same save."""
    parts = SaveParts(fullest_versions(row for row in history.versions if row.restorable))
    own = {row.save.series for row in group}
    others = [row for row in parts.of(group[0]) if row.save.series not in own]
    return [row for row in others if group[0].is_bad or not row.is_bad]


def whole_save(history: History, group: Group) -> list[Version]:
    """With its other parts, whether or not they are archived."""
    rows = (row for row in history.versions if row.status == "complete")
    parts = SaveParts(fullest_versions(row for row in rows if row.restorable or row.on_disk))
    return [*group, *parts.of(group[0])] if group and group[0].save.rank is None else group


def trainers_best(history: History, group: Group) -> list[Version]:
    """The version that the trainer called its best when it made this save."""
    if group[0].save.best == group[0].name:
        return []
    return best_named_by(group[0], [row for row in history.versions if row.restorable])
