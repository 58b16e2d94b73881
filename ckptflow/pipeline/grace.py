"""A version that no rule keeps is marked, and may go only once its mark is old by two clocks."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ckptflow.archive.layout import short_hash
from ckptflow.archive.records import MARKS, MarkRecord
from ckptflow.model.values import NO_FLOATS
from ckptflow.model.versions import Version
from ckptflow.pipeline.deleting import doomed
from ckptflow.rules.retention import Decision, in_their_place
from ckptflow.runs.state import RunState
from ckptflow.settings import Policy
from ckptflow.stores.parallel import in_parallel
from ckptflow.text import human_time

_LAST_TIME = 1e11  # that can still be printed
_UNREAD_GRACE = 7 * 86400.0


def grace_for(state: RunState, policy: Policy, decisions: Sequence[Decision]) -> float | None:
    """If nobody can tell that the saves which stay are good, a person needs time to notice."""
    if policy.grace is not None or not state.run.settings.reads_values:
        return policy.grace
    losing = {row.series for row in doomed(decisions)}
    newest = (rows[-1] for rows in in_their_place(decisions) if rows[-1].series in losing)
    return _UNREAD_GRACE if any(map(_is_unknown, newest)) else None


def _is_unknown(row: Version) -> bool:
    values, has_weights = row.values, any(file.role == "weights" for file in row.checkpoint.files)
    is_read = values and (not values.unread or (values.unread == NO_FLOATS and has_weights))
    return not (is_read or row.diagnosis.is_decided)


class Marks:
    def __init__(self, state: RunState, grace: float | None) -> None:
        self._state, self._grace = state, grace
        events = state.history.events
        self._uses = Counter(e.version for e in events if e.action in ("pinned", "restored"))

    def waiting(self, rows: Sequence[Version], *, mark: bool) -> dict[str, float]:
        """Of versions that no rule keeps, those that may not go yet, and from when they may."""
        if not (grace := self._grace):
            return {}
        ledger, now = self._state.ledger, self._state.run.workspace.now()

        def seconds_left(row: Version) -> float:
            life = short_hash(f"{row.archived_at or 0:.6f}", self._uses[row.id])
            record = ledger.read_or_warn(MARKS, row.id) if ledger.has(MARKS, row.id) else None
            if record is None or record.life != life:
                if mark:
                    ledger.write(MARKS, row.id, MarkRecord(now, life))
                return grace
            left = record.at + grace - now
            return left if left > 0 else grace - ledger.age(MARKS, row.id)

        lefts = zip(rows, in_parallel(seconds_left, rows), strict=True)
        return {row.id: min(now + left, _LAST_TIME) for row, left in lefts if left > 0}


def with_grace(
    state: RunState, decisions: Sequence[Decision], due: Mapping[str, float]
) -> list[Decision]:
    def deferred(row: Version, reason: str) -> Decision:
        marked = "marked" if state.ledger.has(MARKS, row.id) else "to be marked"
        return Decision(row, True, f"{reason}; {marked}, goes after {human_time(due[row.id])}")

    return [deferred(d.version, d.reason) if d.version.id in due else d for d in decisions]


def unmark_kept(state: RunState, decisions: Sequence[Decision]) -> None:
    state.ledger.remove(MARKS, {*state.ledger.names(MARKS)} - {row.id for row in doomed(decisions)})
