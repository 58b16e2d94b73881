"""What a restored save is good for. The terminal and the flow's artifact both say it."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptflow.model.saves import missing_from
from ckptflow.model.versions import Group
from ckptflow.text import some


class Use(NamedTuple):
    advice: str  # the save's path, or "it", makes it a sentence
    warnings: Sequence[str]
    doubts: Sequence[str]  # it may do all the same


def use_of(group: Group, *, weights_only: bool, copy: bool) -> Use:
    """Nobody is warned of the lack of what they did not ask for."""
    first, missing = group[0], missing_from(group)
    has_only_weights = not (first.can_resume or first.is_bad or first.is_unknown)
    warnings = []
    if first.is_bad:
        warnings.append(f"{first.name} is bad: {first.diagnosis.reason}")
    if has_only_weights and not weights_only:
        warnings.append(f"{first.name} holds weights only; training cannot resume from it")
    if missing and not weights_only:
        warnings.append(f"{first.name} lacks {some(missing)}; training cannot resume from it")
    if first.is_bad:
        advice = "Only look for the fault in"
    elif first.is_unknown:
        advice = "No known save: see for yourself what is in"
    elif weights_only or has_only_weights:
        advice = "Evaluate or fine-tune the weights in"
    else:
        advice = "Evaluate or inspect" if copy or missing else "Resume from"
    suspect = [row for row in group if row.health == "suspect"][:1]
    return Use(advice, warnings, [f"{v.name} is suspect: {v.diagnosis.reason}" for v in suspect])
