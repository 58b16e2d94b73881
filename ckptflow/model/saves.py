"""A save: all that a trainer wrote for one step, on every rank and in every part."""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from ckptflow.model.versions import Group, Version, fullest_versions

Available = Callable[[Version], bool]


class Save(NamedTuple):
    versions: tuple[Version, ...]  # every version of each of its checkpoints, in order

    @property
    def last(self) -> Version:
        """The one by which it has its start, its step and its place in the order."""
        return self.versions[-1]

    @property
    def counts(self) -> bool:
        """Whether the run has gone on with it. An export has not, nor has one rank's file."""
        whole = [row for row in self.versions if row.status == "complete"]
        return any(row.checkpoint.resumable is not False for row in _with_their_needs(whole, True))

    def pick(
        self, available: Available, here: Container[str] = (), *, strict: bool = True
    ) -> Group:
        """The fullest version of each checkpoint, the one to give a trainer first. None unless
        the save is whole with those. If not `strict`, a part that it only seems to lack is none.
        """
        rows = [row for row in self.versions if row.status == "complete" and available(row)]
        rows = fullest_versions(rows, here)
        if not (mains := _with_their_needs(rows, strict)):
            return []
        main = max(mains, key=lambda row: (row.can_resume, not row.is_bad, row.turn))
        ranks = [
            v for v in rows if v.checkpoint.family == main.checkpoint.family and v.rank is not None
        ]
        first = sorted(ranks, key=lambda row: row.rank or 0) or [main]
        ids = {row.id for row in first}
        return [*first, *(v for v in rows if v.id not in ids and (main.is_bad or not v.is_bad))]

    def to_resume(
        self, available: Available, here: Container[str] = (), *, strict: bool = True
    ) -> Group:
        group = self.pick(available, here, strict=strict)
        return group if all(row.can_resume for row in ranks_of(group)) else []


def _with_their_needs(rows: list[Version], strict: bool) -> list[Version]:
    parts = {row.part for row in rows}
    wanted = {(row.standing.needs, row.standing.usual) for row in rows}  # all ranks share theirs
    met = {each for each in wanted if each[0] <= parts and (not strict or each[1] <= parts)}
    return [row for row in rows if (row.standing.needs, row.standing.usual) in met]


def ranks_of(group: Group) -> Group:
    """Those whose paths a trainer is given: the first, and its other ranks."""
    return [row for row in group if row.rank is not None] or group[:1]


def missing_from(group: Group) -> list[str]:
    """The parts that the saves before it had."""
    return sorted(group[0].standing.usual - {row.part for row in group}) if group else []


def saves_of(versions: Iterable[Version]) -> list[Save]:
    """Oldest first."""
    together: dict[int, list[Version]] = {}
    for row in sorted(versions, key=lambda row: (row.standing.save, row.turn)):
        together.setdefault(row.standing.save, []).append(row)
    return [Save(tuple(rows)) for rows in together.values()]
