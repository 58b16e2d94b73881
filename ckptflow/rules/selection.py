"""Which archived versions a request means."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import takewhile

from ckptflow.errors import CkptflowError, TieError, UsageError
from ckptflow.lineage.latest import choose_latest
from ckptflow.lineage.unknown_files import current_state
from ckptflow.model.advice import fetch_a_copy
from ckptflow.model.checkpoints import Mode
from ckptflow.model.command_lines import CommandLines, as_hint
from ckptflow.model.history import ArchiveView, Choice, History
from ckptflow.model.labels import LATEST, names_in_force
from ckptflow.model.saves import Save, missing_from, saves_of
from ckptflow.model.versions import Group, Version, fullest_versions, known_saves
from ckptflow.rules.ranking import rank_by_metric, require_mode
from ckptflow.rules.retention import best_named_by
from ckptflow.text import near_names, some


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    step: int | None = None
    attempt: int | None = None
    checkpoint: str | None = None
    version: str | None = None
    best: str | None = None
    mode: Mode | None = None
    name: str | None = None  # what follows the `@`, unless that is a step

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.step, self.checkpoint, self.best)) > 1:
            raise UsageError("Give only one of --step, --checkpoint and --best.")
        if self.mode is not None and self.best is None:
            raise UsageError("--mode needs --best.")

    @property
    def is_default(self) -> bool:
        return self in (Selection(), Selection(name=LATEST))

    @property
    def is_given(self) -> bool:
        return self != Selection()


def select(
    run: str,
    history: History,
    archive: ArchiveView,
    selection: Selection,
    commands: CommandLines,
    here: Container[str] = (),
) -> Group:
    """One save, from what is in the archive or `here`."""
    if selection.name and selection.name != LATEST:
        selection = _as_named(run, history, selection.name)
    stored = [v for v in history.versions if v.stored or (v.id in here and v.status == "complete")]
    see_why = f"{commands.hint('status', run)} says why, and what to do."
    if not stored:
        raise CkptflowError(f"No checkpoint of {run} is in the archive. {see_why}")
    if selection.checkpoint is not None or selection.version is not None:
        return _with_its_save(history, _by_name(run, history, selection, stored), stored)
    if selection.step is not None:
        return _by_step(run, history, selection, stored)
    sound = fullest_versions(row for row in stored if not (row.damaged or row.is_bad))
    if selection.best is not None:
        mode = require_mode(stored, selection.best, selection.mode)
        ranked = rank_by_metric(sound, selection.best, mode)
        if ranked and math.isfinite(ranked[0].metrics[selection.best]):
            return _with_its_save(history, ranked[0], stored)
        if ranked:
            raise CkptflowError(
                f"No checkpoint of {run} is the best: {selection.best} is NaN or infinite in all "
                f"that could be restored. {commands.hint('status', run)} lists them."
            )
    else:
        choice = choose_latest(history, archive, None, lambda row: row.restorable)
        if group := untied(choice, run, commands) or newest_model(history):
            return group
        if unknown := current_state(history, archive, None, []):
            return [unknown]
    if bad := [row for row in stored if row.is_bad]:
        last = bad[-1]
        raise CkptflowError(
            f"No fitting checkpoint of {run} is good: {last.name} is bad ({last.diagnosis.reason})."
            f" {as_hint(fetch_a_copy(commands, run, last.name, last.id))} fetches it all the same."
        )
    raise CkptflowError(f"No fitting checkpoint of {run} is whole in the archive. {see_why}")


def _as_named(run: str, history: History, name: str) -> Selection:
    """A name that a person gave comes before a checkpoint's own."""
    names, own = names_in_force(history.namings), {row.name for row in history.versions}
    if name in names:
        return Selection(version=names[name][0])
    if name.rstrip("/") not in own:
        known = near_names(name, [LATEST, *names] + sorted(own) * (not names))
        raise UsageError(f"{run} has no save named {name!r}. {known}")
    return Selection(checkpoint=name)


def on_record(run: str, history: History, selection: Selection, commands: CommandLines) -> Group:
    """The save that a restore would mean, also if it is only on a disk, or is gone."""
    if selection.is_default:
        latest = untied(history.choice, run, commands)
        is_archived = latest and all(row.restorable for row in latest)
        if latest and (is_archived or not any(row.restorable for row in history.versions)):
            return latest
    on_disk = {row.id for row in history.versions if row.on_disk}
    try:
        return select(run, history, ArchiveView(), selection, commands, on_disk)
    except CkptflowError:
        everywhere = {row.id for row in history.versions}
        return select(run, history, ArchiveView(), selection, commands, everywhere)


def newest_model(history: History, here: Container[str] = ()) -> Group:
    """Whether or not it holds more than weights."""

    def is_at_hand(row: Version) -> bool:
        return (row.restorable or row.id in here) and not (row.is_bad or row.is_unknown)

    groups = (save.pick(is_at_hand, here) for save in reversed(history.saves))
    return next(filter(None, groups), [])


def untied(choice: Choice, subject: str, commands: CommandLines) -> Group:
    """Raises in a tie. `subject` is the run, or its folder."""
    if (higher := choice.rival) is None:
        return choice.group
    newer = choice.group[0]
    answers = (
        f"To go on from {row.name}: {commands.line('rollback', subject, checkpoint=row.name)}"
        for row in (newer, higher)
    )
    error = TieError(
        f"{subject}: {higher.name} has the higher step, but {newer.name} the later time, and both "
        "were first seen together. Either the job went back, or a clock or a copy has changed the "
        "times.\n" + "\n".join(answers)
    )
    error.later = newer.id
    raise error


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


def _by_name(
    run: str, history: History, selection: Selection, stored: Sequence[Version]
) -> Version:
    versions, rival = history.versions, history.choice.rival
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
    chosen = [row for row in chosen if rival and row.id == rival.id] or chosen  # a tie's answer
    return fullest_versions(_require_stored(run, chosen, stored))[-1]


def _require_stored(run: str, rows: list[Version], at_hand: Sequence[Version]) -> list[Version]:
    ids = {row.id for row in at_hand}
    stored = [row for row in rows if row.id in ids]
    stored = [row for row in stored if not row.damaged] or stored
    if not stored:
        why = "has expired from" if rows[-1].expired_at else f"is {rows[-1].status} and is not in"
        raise UsageError(f"{rows[-1].name} of {run} {why} the archive.")
    return stored


def _by_step(run: str, history: History, selection: Selection, stored: Sequence[Version]) -> Group:
    versions, step, attempt = history.versions, selection.step or 0, selection.attempt
    rows = [row for row in versions if row.step == step and attempt in (None, row.attempt)]
    if not rows:
        steps = {row.step for row in versions if row.stored and row.step is not None}
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:5])
        where = run if attempt is None else f"attempt {attempt} of {run}"
        raise UsageError(
            f"{where} has no step {step}. Nearest archived: {some(nearest) or 'none'}."
        )
    wanted = {row.id: row for row in _require_stored(run, rows, stored)}
    usable = {*wanted, *(row.id for row in stored if not row.damaged)}
    saves = (history.saves[n] for n in sorted({row.standing.save for row in wanted.values()}))
    groups = [g for save in saves if (g := save.pick(lambda v: v.id in usable, strict=False))]
    if not groups:
        raise CkptflowError(f"Step {step} of {run} is not in the archive for every rank.")
    return ([g for g in groups if g[0].can_resume and not missing_from(g)] or groups)[-1]


def _with_its_save(history: History, chosen: Version, stored: Sequence[Version]) -> Group:
    """The chosen version first, so that its path is the one printed."""
    ids = {row.id for row in stored if not row.damaged and (chosen.is_bad or not row.is_bad)}
    others = (v for v in history.save_of(chosen).versions if v.id in ids and v.part != chosen.part)
    return [chosen, *fullest_versions(others)]


def archived_saves(versions: Sequence[Version]) -> list[Group]:
    """Those that are not bad and have every rank and part stored, oldest first."""
    saves = saves_of(known_saves(versions))
    return [
        group
        for save in saves
        if not any(v.on_disk and v.status != "broken" and not v.has_manifest for v in _parts(save))
        if (group := save.pick(lambda v: v.restorable and not v.is_bad, strict=save is saves[-1]))
    ]


def _parts(save: Save) -> list[Version]:
    """Those that no archived version stands for."""
    stored = {row.part for row in save.versions if row.restorable}
    return [row for row in save.versions if row.part not in stored]


def trainers_best(history: History, group: Group) -> list[Version]:
    """The version that the trainer called its best when it made this save."""
    if group[0].checkpoint.best == group[0].name:
        return []
    return best_named_by(group[0], [row for row in history.versions if row.restorable])
