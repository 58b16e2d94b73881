"""`reject` and `accept`: a person's word on saves, kept in the archive for every machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from ckptflow.archive.records import RULINGS, RulingRecord
from ckptflow.errors import UsageError
from ckptflow.formats.common.decoding import escape_non_utf8
from ckptflow.model.history import History
from ckptflow.model.versions import Version, newest
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.runs.loading import after_writing, load, scanned_again
from ckptflow.runs.opening import open_run
from ckptflow.runs.workspace import Workspace
from ckptflow.text import near_names, some


@dataclass(frozen=True, slots=True, kw_only=True)
class Saves:
    from_step: int | None = None
    step: int | None = None
    checkpoint: str | None = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.from_step, self.step, self.checkpoint)) != 1:
            raise UsageError("Say which saves, with one of --from-step, --step and --checkpoint.")


@dataclass(frozen=True, slots=True)
class Ruled:
    run: str
    versions: Sequence[Version]
    latest: Sequence[Version]  # what the run resumes from now


def rule(
    workspace: Workspace, name: str, saves: Saves, *, accept: bool, reason: str | None = None
) -> Ruled:
    run = open_run(workspace, workspace.require_archive(), name)
    with workspace.lock(name) as lock:
        state = load(scanned_again(run))
        rows = _select(name, state.history, saves)
        if accept:  # not what an earlier attempt left at the same step
            rows = [row for row in rows if not row.diagnosis.given_up] or rows
        rows += _twins(rows, state.history.versions)
        keys = tuple(dict.fromkeys(key for row in rows for key in (row.save_key, row.id)))
        text = escape_non_utf8(reason) if reason else None
        is_open_ended = saves.from_step is not None and not accept
        counts_anew = accept and any(row.start in state.history.ignored for row in rows)
        ruling = RulingRecord(accept, keys, text, workspace.now(), is_open_ended, True, counts_anew)
        lock.check()
        action = "accepted" if accept else "rejected"
        state.ledger.append(RULINGS, action, ruling)
        for row in rows:
            state.ledger.log(workspace.event(action, row))
        history = write_catalog(after_writing(state), lock).history
    return Ruled(name, rows, history.latest)


def _twins(rows: Sequence[Version], versions: Sequence[Version]) -> list[Version]:
    """The same weights under another name, such as last.ckpt."""
    steps: dict[int | None, set[int | None]] = {}
    for row in rows:
        steps.setdefault(row.values.weights_mark if row.values else None, set()).add(row.step)
    ids = {row.id for row in rows}
    return [
        row
        for row in versions
        if row.id not in ids and row.values and (mark := row.values.weights_mark) is not None
        if mark in steps and (row.step is None or {row.step, None} & steps[mark])
    ]


def _select(run: str, history: History, saves: Saves) -> list[Version]:
    """Of the newest job that has any."""
    versions = [row for row in history.versions if row.status == "complete"]
    if saves.checkpoint is not None:
        name = saves.checkpoint.rstrip("/") or saves.checkpoint
        if (last := newest(row for row in versions if row.name == name)) is None:
            hint = near_names(name, {row.name for row in versions})
            raise UsageError(f"{run} has no whole checkpoint {name!r}. {hint}")
        return [last, *(v for v in history.save_of(last).versions if v.sound and v is not last)]
    numbered = [(row.step, row) for row in versions if row.step is not None]
    lowest = saves.from_step
    rows = [
        v for step, v in numbered if step == saves.step or (lowest is not None and step >= lowest)
    ]
    if not rows:
        steps = sorted({step for step, _ in numbered})[-5:]
        wanted = f"at step {saves.step}" if lowest is None else f"from step {lowest} on"
        raise UsageError(f"{run} has no save {wanted}. Its last steps: {some(steps) or 'none'}.")
    job = max(rows, key=attrgetter("turn")).job
    rows = [row for row in rows if row.job == job]
    if lowest is None:
        return rows
    # A final model or a `last.pt` may have no step, and yet came after.
    last = max(rows, key=lambda row: (row.attempt, -(row.step or 0)))
    unnumbered = (v for v in versions if v.step is None and v.job == job)
    return [*rows, *(row for row in unnumbered if row.turn > last.turn or _with(row, last))]


def _with(a: Version, b: Version) -> bool:
    return (a.saved_at or 0) >= (b.saved_at or 0) and a.arrival >= b.arrival
