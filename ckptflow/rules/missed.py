"""Saves that came and went between two looks, as far as the stride of the others shows."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import attrgetter

from ckptflow.model.findings import Finding, finding_on
from ckptflow.model.versions import Version, by_series
from ckptflow.text import count

_NEIGHBOURS = 4  # intervals on each side that show the stride


def missed_saves(versions: Sequence[Version]) -> Iterator[Finding]:
    for series in by_series(versions).values():
        # What was thinned out before the first look was not missed.
        first_look = min(version.arrival for version in series)
        if any(version.arrival > first_look for version in series):
            for _, attempt in groupby(series, attrgetter("attempt", "job")):
                yield from _in_attempt(list(filter(_is_saved_in_turn, attempt)), first_look)


def _is_saved_in_turn(version: Version) -> bool:
    """A single file with a metric is often saved only when that improves."""
    save = version.checkpoint
    return save.step is not None and (save.is_folder or not save.metrics)


def _in_attempt(saves: Sequence[Version], first_look: int) -> Iterator[Finding]:
    pairs = [(a, b) for a, b in pairwise(saves) if (b.step or 0) > (a.step or 0)]
    gaps = [(b.step or 0) - (a.step or 0) for a, b in pairs]
    for index, ((earlier, later), gap) in enumerate(zip(pairs, gaps, strict=True)):
        if later.arrival <= first_look or earlier.arrival > later.arrival:
            continue
        before = gaps[max(0, index - _NEIGHBOURS) : index]
        after = gaps[index + 1 : index + 1 + _NEIGHBOURS]
        stride = _stride([*before, *after])
        if stride is None or gap % stride or gap == stride:
            continue
        # Else the stride may have changed. Rotation takes the oldest first, so a save that is
        # still there shows that the next did not go.
        if (stride in before and stride in after) or not (
            earlier.on_disk or gap in before[-1:] + after[:1]
        ):
            message = (
                f"{count(gap // stride - 1, 'save')} between {earlier.name} and {later.name} "
                f"came and went unseen, if the run saves every {stride:,}"
            )
            yield finding_on(later, "saves_missed", message, "history")


def _stride(gaps: Sequence[int]) -> int | None:
    """The shortest gap that most of the others are multiples of, and that is no accident."""
    for stride in sorted(set(gaps)):
        is_usual = 3 * gaps.count(stride) >= len(gaps)
        if is_usual and 4 * sum(gap % stride == 0 for gap in gaps) >= 3 * len(gaps):
            return stride
    return None
