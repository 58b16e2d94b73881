"""One finding for each stretch of sick saves, for as long as it concerns the run."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from ckptflow.model.health import Diagnosis
from ckptflow.model.versions import Version, branch_to, by_series
from ckptflow.text import count


class _Stretch(NamedTuple):
    kind: str
    saves: list[Version]
    last_good: Version | None

    @property
    def steps(self) -> tuple[float, float]:
        steps = [version.save.step for version in self.saves if version.save.step is not None]
        return min(steps, default=math.inf), max(steps, default=math.inf)


def with_stretches(
    versions: Sequence[Version], found: dict[str, Diagnosis]
) -> dict[str, Diagnosis]:
    versions = [v._replace(diagnosis=found.get(v.id, Diagnosis())) for v in versions]
    found, stretches = dict(found), list[_Stretch]()
    for series in by_series(versions).values():
        for version in _given_up(series):
            found[version.id] = version.diagnosis._replace(given_up=True)
        if led := [v for v in series if not v.standing.is_left and v.job == series[-1].job]:
            stretches += _open_stretches(branch_to(led[-1], series))
    # A final model has no step for a restart to go back behind.
    newest_good = max((v.arrival for v in versions if v.counts_as_good), default=0)
    stretches = [
        each
        for each in stretches
        if each.steps[0] != math.inf or (each.saves[-1].arrival) >= newest_good
    ]
    reported: list[_Stretch] = []
    for stretch in sorted(stretches, key=lambda each: (each.steps[0], each.saves[0].name)):
        if not any(_covers(other, stretch) for other in reported):
            reported.append(stretch)
            first = stretch.saves[0]
            # On the save's first version, so that a file added later raises nothing new.
            first = next(version for version in versions if version.save_key == first.save_key)
            found[first.id] = first.diagnosis._replace(kind=stretch.kind, finding=_say(stretch))
    return found


def _given_up(series: Sequence[Version]) -> Iterator[Version]:
    """Suspect saves only if the run went back to just the last good one, and not by accident."""
    by_key = {version.save_key: version for version in series}
    for (_, is_left), rows in groupby(series, attrgetter("start", "standing.is_left")):
        left = list(rows) if is_left else []
        before = by_key.get(left[0].standing.previous or "") if left else None
        is_meant = before and before.counts_as_good and not any(v.counts_as_good for v in left)
        yield from (version for version in left if version.is_bad or is_meant)


def _open_stretches(line: Sequence[Version]) -> Iterator[_Stretch]:
    last_good = None
    newest_good = max((v.arrival for v in line if v.counts_as_good), default=0)
    for kind, rows in groupby(line, lambda version: version.diagnosis.kind):
        saves = list(rows)
        is_healed = kind == "bad_values" and saves[-1] is not line[-1]
        is_healed = is_healed and newest_good > (saves[-1].arrival)
        if kind and not is_healed and any(version.on_disk or version.stored for version in saves):
            yield _Stretch(kind, saves, last_good)
        last_good = next((v for v in reversed(saves) if v.counts_as_good), last_good)


def _covers(a: _Stretch, b: _Stretch) -> bool:
    """Another series shows the same trouble: `last.ckpt`, a rank, the final model."""
    is_other_series = a.saves[0].save.series != b.saves[0].save.series
    overlaps = b.steps[0] <= a.steps[1] or b.steps[0] == math.inf
    return a.kind == b.kind and is_other_series and overlaps


def _say(stretch: _Stretch) -> str:
    first, *later = stretch.saves
    health = first.health if stretch.kind != "bad_values" else "bad"
    rest = f", and {'so is' if len(later) == 1 else 'so are'} {count(len(later), 'later save')}"
    good = stretch.last_good
    before = f"The last good save is {_named(good)}" if good else "No good save is known before it"
    return f"{_named(first)} is {health}{rest if later else ''}: {first.diagnosis.reason}. {before}"


def _named(version: Version) -> str:
    save = version.save
    kind = "epoch" if save.step_kind == "epoch" else "step"
    return version.name if save.step is None else f"{version.name} ({kind} {save.step})"
