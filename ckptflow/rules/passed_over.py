"""The saves that look newer than the one chosen, each with the reason why it was not."""

from collections.abc import Sequence

from ckptflow.model.checkpoints import FINAL_MODEL
from ckptflow.model.history import History
from ckptflow.model.versions import Group, Version
from ckptflow.rules.unfinished import Sight, how_unfinished
from ckptflow.text import abridged, some

ONLY_IN_THE_ARCHIVE = "is only in the archive"


def passed_over(
    history: History, chosen: Group, sight: Sight, *, fetches: bool
) -> list[tuple[Version, str]]:
    """The newest first. `fetches` says whether the command could have used the archive."""
    first, found = chosen[0], {}
    why: str | None
    for row in history.versions:
        is_same = row.standing.save == first.standing.save and (row.sound or row.part != first.part)
        if is_same or row.is_unknown or (row.name == FINAL_MODEL and not row.can_resume):
            continue
        if row.turn > first.turn and (row.is_bad or not _is_twin(row, first)):
            why = why_unusable(row, history, sight, fetches=fetches)
            why = why or _not_wanted(row, first, history)
        elif (row.on_disk or row.stored) and row.can_resume:
            why = _looks_newer(row, first)
        else:
            continue
        if why:
            found[row.save_key] = row, why
    return sorted(found.values(), key=lambda each: (each[0].arrival, each[0].step or 0))[::-1]


def _is_twin(row: Version, chosen: Version) -> bool:
    """Such as last.ckpt beside the numbered file of its step."""
    return row.series != chosen.series and row.step == chosen.step is not None


def why_unusable(row: Version, history: History, sight: Sight, *, fetches: bool) -> str | None:
    cause = next((abridged(each.message, 200) for each in row.checkpoint.problems), "")
    if row.status == "writing":
        return how_unfinished(row, history, sight, cause)
    if row.status == "broken":
        return f"is broken ({cause})" if cause else "is broken"
    if row.status == "listed":
        return "was named or begun, but its files are not there"
    if row.is_bad:
        return f"is bad ({abridged(row.diagnosis.reason or '', 200)})"
    if not row.can_resume:
        return "holds weights only"
    if row.id in sight.here or (row.restorable and fetches):
        return None
    if row.restorable:
        return ONLY_IN_THE_ARCHIVE
    if row.damaged:
        return "is damaged in the archive"
    if row.expired_at:
        return "has expired from the archive"
    where = f"is only on {row.place.host}, in" if row.on_disk else "is gone from"
    return f"is not in the archive, and {where} {row.place.path}"


def _not_wanted(row: Version, chosen: Version, history: History) -> str:
    if history.choice.why == "rollback":
        return "was given up by a rollback"
    if parent := history.ignored.get(row.start):
        return f"is from a job that ignored {parent.name}"
    if row.job != chosen.job or (history.rivals and row.writer != chosen.writer):
        return f"is another job's, from {row.place.path} on {row.place.host}"
    if chosen.name in history.pointers:
        return "is not the one that the run's pointer file names"
    if row.standing.is_left:
        return "is on a branch that a later start has left"
    return "is not whole on every rank or in every part, or is not what the last pointer file named"


def _looks_newer(row: Version, chosen: Version) -> str | None:
    """For a save that one witness takes for the newer."""
    if row.checkpoint.step_kind != chosen.checkpoint.step_kind:
        return None
    is_same_series = row.series == chosen.series
    if (row.step or 0) > (chosen.step or 0):
        if row.job == chosen.job and not is_same_series:
            return "has a higher step, but was saved earlier"
        earlier = "attempt" if row.job == chosen.job else "job"
        return f"has a higher step, but belongs to an earlier {earlier}"
    if is_same_series and row.arrival > chosen.arrival:
        return "was seen later, but its step and its time are earlier"
    return None


def describe_passed_over(saves: Sequence[tuple[Version, str]], limit: int = 3) -> list[str]:
    reasons: dict[str, str] = {}
    for row, why in saves:  # a name that was saved over is told once, by its newest save
        reasons.setdefault(row.name, why)
    names = list(reasons)
    lines = [f"Passing over {name}, which {reasons[name]}." for name in names[:limit]]
    if rest := names[limit:]:
        lines.append(f"Also passing over {some(rest, 5)}.")
    return lines
