"""Which saves a trainer must not find, if it is to go on from the chosen one. Pure."""

import posixpath
from collections.abc import Collection, Container, Sequence

from ckptflow.formats.common.hints import is_plain_save_name
from ckptflow.formats.rules import is_fixed_name, says_newest
from ckptflow.history.latest import is_newer
from ckptflow.history.parts import SaveParts, is_regular
from ckptflow.history.times import progress_of
from ckptflow.model.history import History
from ckptflow.model.saves import FINAL_MODEL
from ckptflow.model.versions import Group, Version


def in_the_way(history: History, chosen: Group, in_sight: Container[str]) -> list[Version]:
    """Without a `chosen` save, the job starts from scratch."""
    rows = [row for row in history.versions if row.id in in_sight]
    if not any(finding.kind == "rolled_back" for finding in history.open_findings):
        # Nothing is known against these, and the trainer's own logic may be right to take them.
        rows = [row for row in rows if row.status != "writing" or row.save.problems]
    if not chosen:
        return [row for row in rows if not _is_a_model(row) or _is_one_of_many(row, history)]
    first = chosen[0]
    own = [*chosen, *SaveParts(v for v in history.versions if v.sound).of(first)]
    own += [v for v in history.versions if _is_twin(v, first)]
    ids, series = {row.id for row in chosen}, {row.save.series for row in own}
    later = [row for row in rows if row.id not in ids and _is_later(row, first, own, series)]
    # A model of another series is no save to go on from, unless it is a part of one.
    saves = [v for v in later if not _is_a_model(v) or v.save.series == first.save.series]
    steps = {row.save.step for row in saves} - {None}
    found = [v for v in later if v in saves or (v.save.step in steps and is_regular(v))]
    last = fixed_name_for(history, chosen)
    return found + [v for v in rows if v.name == last and v not in found and _lags(v, first)]


def _is_a_model(row: Version) -> bool:
    """An export, or what the job is built on."""
    save = row.save
    if row.name == FINAL_MODEL and save.resumable is False:
        return True
    is_unknown = save.resumable is None and save.step is None and not says_newest(row.name)
    return not (row.is_bad or save.problems) and (save.resumable is False or is_unknown)


def _is_one_of_many(row: Version, history: History) -> bool:
    """A number alone does not show that: `llama-2-7b.safetensors` has one too."""
    if row.name == FINAL_MODEL or row.save.step is None:
        return says_newest(row.name)
    has_siblings = any(
        v.save.series == row.save.series and v.name != row.name for v in history.versions
    )
    return has_siblings or row.save.step_kind != "unknown" or is_plain_save_name(row.name)


def _has_step_of_its_kind(row: Version, chosen: Version) -> bool:
    kinds = {row.save.step_kind, chosen.save.step_kind}
    return None not in (row.save.step, chosen.save.step) and (
        len(kinds) == 1 or "epoch" not in kinds
    )


def _is_twin(row: Version, chosen: Version) -> bool:
    """Another rank of its step, or `last.ckpt` beside it."""
    is_at_its_step = _has_step_of_its_kind(row, chosen) and row.save.step == chosen.save.step
    return is_at_its_step and row.save.series != chosen.save.series and row.can_resume


def _is_later(row: Version, chosen: Version, own: Collection[Version], series: set[str]) -> bool:
    """By any witness that a trainer might go by."""
    is_flawed = row.is_bad or bool(row.save.problems)
    if not is_flawed and any(row.id == each.id for each in own):
        return False
    if row.save.series in series and _has_step_of_its_kind(row, chosen):
        ahead = _steps_ahead(row, chosen)
        if ahead > 0 or row.save.series != chosen.save.series:
            return ahead > 0 or (ahead == 0 and is_flawed)
    is_recent = says_newest(row.name) or (row.saved_at or 0) > (chosen.saved_at or 0)
    is_rival = row.save.series != chosen.save.series or row.save.step is None
    return is_newer(row, chosen) or (is_flawed and is_recent and is_rival)


def _steps_ahead(row: Version, chosen: Version) -> float:
    """Only its sign counts."""
    (epoch, step, _), (chosen_epoch, chosen_step, _) = (
        progress_of(row.save),
        progress_of(chosen.save),
    )
    return (row.save.series == chosen.save.series and epoch - chosen_epoch) or step - chosen_step


def _lags(row: Version, chosen: Version) -> bool:
    return _has_step_of_its_kind(row, chosen) and _steps_ahead(row, chosen) < 0


def fixed_name_for(history: History, chosen: Group, moved: Container[str] = ()) -> str | None:
    """A name such as `last.ckpt`, under which the trainer keeps a copy of each save like this.

    One such as `model.pt` may be an old save on purpose, so it counts only if it was `moved`.
    """
    first, save = chosen[0], chosen[0].save
    if len(chosen) > 1 or not (save.resumable and _is_single(first)) or says_newest(first.name):
        return None
    copies = [
        row
        for row in history.versions
        if says_newest(row.name) or (row.id in moved and is_fixed_name(row.name))
        if row.job == first.job and row.save.resumable is not False and _is_single(row)
        if (row.save.format, row.save.is_folder) == (save.format, save.is_folder)
        if posixpath.dirname(row.name) == posixpath.dirname(first.name)
    ]
    newest = max(copies, key=lambda row: row.saved_at or 0, default=None)
    return newest and newest.name


def _is_single(row: Version) -> bool:
    return row.save.is_folder or len(row.save.files) == 1


def coming_back(history: History, needed: Sequence[Version], aside: Container[str]) -> Group:
    """The `needed` saves that are set aside, and with them those that had led up to them."""
    if not (returning := [row for row in needed if row.id in aside]):
        return []
    attempts = {row.save.series: row.attempt for row in history.versions if row.sound}
    later = in_the_way(history, [needed[0]], aside)
    rows = [v for v in history.versions if v.id in aside and v.sound and not v.is_bad]
    rows = [v for v in rows if v.attempt == attempts[v.save.series] and v not in later]
    return list({row.name: row for row in [*rows, *returning]}.values())


def saved_before(row: Version, chosen: Version) -> bool:
    """Whether it is an earlier save, and no twin or part of `chosen`."""
    if _has_step_of_its_kind(row, chosen):
        return _lags(row, chosen) and is_newer(chosen, row)
    marks = [each.values and each.values.weights_mark for each in (row, chosen)]
    return is_newer(chosen, row) and not (marks[0] and marks[0] == marks[1])
