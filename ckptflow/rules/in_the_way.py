"""Which saves a trainer must not find, if it is to go on from the chosen one. Pure."""

from collections.abc import Collection, Container, Sequence

from ckptflow.formats import guessed
from ckptflow.formats.common.hints import is_plain_save_name
from ckptflow.formats.common.start_names import is_hpc_name
from ckptflow.formats.fixed_names import is_fixed_name, is_named_for, says_newest
from ckptflow.lineage.grouping import is_regular
from ckptflow.lineage.times import copy_time, progress_of
from ckptflow.model.checkpoints import FINAL_MODEL
from ckptflow.model.history import History
from ckptflow.model.versions import Group, Version

_MOST_PIECES = 256  # a higher number in a name is a step


def in_the_way(history: History, chosen: Group, in_sight: Container[str]) -> list[Version]:
    """Without a `chosen` save, the job starts from scratch."""
    rows = [row for row in history.versions if row.id in in_sight and not row.is_unknown]
    if history.choice.why != "rollback":
        # Nothing is known against these, and the trainer's own logic may be right to take them.
        rows = [row for row in rows if row.status != "writing" or row.checkpoint.problems]
    if not chosen:
        return [row for row in rows if not _is_a_model(row) or _is_one_of_many(row, history)]
    first = chosen[0]
    own = [row for row in history.save_of(first).versions if row.sound]
    own += [v for v in history.versions if _is_twin(v, first)]
    pieces = {row.id for row in written_with(history, chosen)}
    rows = [row for row in rows if row.id not in pieces]
    ids, series = {row.id for row in chosen}, {row.series for row in own}
    later = [row for row in rows if row.id not in ids and _is_later(row, first, own, series)]
    # A model of another series is no save to go on from, unless it is a part of one.
    saves = [v for v in later if not _is_a_model(v) or v.series == first.series]
    steps = {row.step for row in saves} - {None}
    found = [v for v in later if v in saves or (v.step in steps and is_regular(v))]
    numbers = {row.standing.save for row in found if is_regular(row)} - {first.standing.save}
    moving = {row.id for row in found}  # a save moves as one
    parts = (row for row in rows if row.standing.save in numbers and is_regular(row))
    found += [row for row in parts if row.id not in moving]
    fixed = fixed_names(history, chosen)
    others = (row for row in rows if row.name in fixed and row not in found)
    return found + [row for row in others if _is_stale(row, fixed[row.name])]


def written_with(history: History, chosen: Group) -> list[Version]:
    """What is a save of its own only by a guess may be a piece of the chosen one."""
    first = chosen[0]
    if first.checkpoint.format != guessed.NAME or history.choice.why == "rollback":
        return []
    rows = [v for v in history.versions if v.checkpoint.format == guessed.NAME and v not in chosen]
    rows = [v for v in rows if v.restorable and not v.is_bad and v.writer == first.writer]
    rows = [v for v in rows if v.step == first.step or (v.step or 0) < _MOST_PIECES]
    apart = (abs((row.saved_at or 0) - (first.saved_at or 0)) for row in rows)
    together = (row for row, gap in zip(rows, apart, strict=True) if gap <= copy_time(row))
    return list({row.name: row for row in together}.values())


def _is_a_model(row: Version) -> bool:
    """An export, or what the job is built on."""
    save = row.checkpoint
    if row.name == FINAL_MODEL and save.resumable is False:
        return True
    is_unknown = save.resumable is None and save.step is None and not says_newest(row.name)
    return not (row.is_bad or save.problems) and (save.resumable is False or is_unknown)


def _is_one_of_many(row: Version, history: History) -> bool:
    """A number alone does not show that: `llama-2-7b.safetensors` has one too."""
    if row.name == FINAL_MODEL or row.step is None:
        return says_newest(row.name)
    has_siblings = any(v.series == row.series and v.name != row.name for v in history.versions)
    return has_siblings or row.checkpoint.step_kind != "unknown" or is_plain_save_name(row.name)


def _has_step_of_its_kind(row: Version, chosen: Version) -> bool:
    kinds = {row.checkpoint.step_kind, chosen.checkpoint.step_kind}
    return None not in (row.step, chosen.step) and (len(kinds) == 1 or "epoch" not in kinds)


def _is_twin(row: Version, chosen: Version) -> bool:
    """Another rank of its step, or `last.ckpt` beside it."""
    is_at_its_step = _has_step_of_its_kind(row, chosen) and row.step == chosen.step
    return (
        is_at_its_step
        and row.series != chosen.series
        and row.can_resume
        and (row.start == chosen.start or row.turn < chosen.turn)
    )


def _is_later(row: Version, chosen: Version, own: Collection[Version], series: set[str]) -> bool:
    """By any witness that a trainer might go by."""
    is_flawed = row.is_bad or bool(row.checkpoint.problems)
    if not is_flawed and any(row.id == each.id for each in own):
        return False
    if is_hpc_name(row.name) and not is_hpc_name(chosen.name):
        return True
    if row.series in series and _has_step_of_its_kind(row, chosen):
        ahead = _steps_ahead(row, chosen)
        if ahead > 0 or row.series != chosen.series:
            return ahead > 0 or (ahead == 0 and is_flawed)
    if (
        says_newest(chosen.name)
        and says_newest(row.name)
        and not is_named_for(row.name, chosen.name)
    ):
        return False  # another part of it: without that, a trainer might go on in silence
    is_recent = says_newest(row.name) or (row.saved_at or 0) > (chosen.saved_at or 0)
    is_rival = row.series != chosen.series or row.step is None
    return row.turn > chosen.turn or (is_flawed and is_recent and is_rival)


def _steps_ahead(row: Version, chosen: Version) -> float:
    """Only its sign counts."""
    (epoch, step, _), (chosen_epoch, chosen_step, _) = (
        progress_of(row.checkpoint),
        progress_of(chosen.checkpoint),
    )
    return (row.series == chosen.series and epoch - chosen_epoch) or step - chosen_step


def _lags(row: Version, chosen: Version) -> bool:
    return _has_step_of_its_kind(row, chosen) and _steps_ahead(row, chosen) < 0


def fixed_names(history: History, chosen: Group, moved: Container[str] = ()) -> dict[str, Version]:
    """Names such as `last.ckpt`, each with the part of `chosen` that the trainer keeps there too.

    One such as `model.pt` may be an old save on purpose, so it counts only if it was `moved`.
    """
    parts = [row for row in chosen if _is_single(row)]
    fixed = [
        row
        for row in history.versions
        if says_newest(row.name) or (row.id in moved and is_fixed_name(row.name))
    ]
    names = {}
    for row in sorted(fixed, key=lambda row: row.saved_at or 0):
        originals = [part for part in parts if _may_hold(row, part)]
        if len(originals) == 1 and not says_newest(originals[0].name):
            names[originals[0].id] = row.name, originals[0]
    return dict(names.values())


def _may_hold(fixed: Version, part: Version) -> bool:
    a, b = fixed.checkpoint, part.checkpoint
    is_alike = (a.format, a.is_folder, a.rank) == (b.format, b.is_folder, b.rank)
    is_as_full = a.resumable == b.resumable or (b.resumable and not fixed.sound)
    return bool(is_alike and is_as_full and _is_single(fixed)) and is_named_for(a.name, b.name)


def _is_stale(fixed: Version, part: Version) -> bool:
    """Files and names may count epochs, or steps, one apart."""
    are_steps = fixed.checkpoint.step_kind == "step" and part.checkpoint.step_kind != "epoch"
    return are_steps and _lags(fixed, part) and _steps_ahead(fixed, part) < -1


def _is_single(row: Version) -> bool:
    return row.checkpoint.is_folder or len(row.checkpoint.files) == 1


def coming_back(history: History, needed: Sequence[Version], aside: Container[str]) -> Group:
    """The `needed` saves that are set aside, and with them those that had led up to them."""
    if not (returning := [row for row in needed if row.id in aside]):
        return []
    later = in_the_way(history, [needed[0]], aside)
    rows = [v for v in history.versions if v.id in aside and v.sound and not v.is_bad]
    rows = [v for v in rows if not v.standing.is_left and v not in later]
    return list({row.name: row for row in [*rows, *returning]}.values())


def saved_before(row: Version, chosen: Version) -> bool:
    """Whether it is an earlier save, and no twin or part of `chosen`."""
    if _has_step_of_its_kind(row, chosen):
        return _lags(row, chosen) and chosen.turn > row.turn
    marks = [each.values and each.values.weights_mark for each in (row, chosen)]
    return chosen.turn > row.turn and not (marks[0] and marks[0] == marks[1])
