"""`reject` and `accept`: a person's word on saves, kept in the archive for every machine."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from operator import attrgetter

from ckptflow.archive.records import RULINGS, RulingRecord
from ckptflow.errors import UsageError
from ckptflow.formats.common.decoding import escape_non_utf8
from ckptflow.model.history import History
from ckptflow.model.versions import Version, newest
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.rules.selection import Selection, on_record
from ckptflow.runs.loading import after_writing, load, scanned_again
from ckptflow.runs.opening import open_run
from ckptflow.runs.saves import save_in
from ckptflow.runs.workspace import Workspace
from ckptflow.text import near_names, some


@dataclass(frozen=True, slots=True, kw_only=True)
class Saves:
    from_step: int | None = None
    step: int | None = None
    checkpoint: str | None = None


@dataclass(frozen=True, slots=True)
class Ruled:
    run: str
    versions: Sequence[Version]
    latest: Sequence[Version]  # what the run resumes from now


def rule(
    workspace: Workspace, name: str, saves: Saves, *, accept: bool, reason: str | None = None
) -> Ruled:
    registry = workspace.require_archive()
    name, selection = save_in(registry, name, Selection())
    if sum(each is not None for each in astuple(saves)) + selection.is_given != 1:
        raise UsageError(
            "Say which saves, as in RUN@STEP or with one of --from-step, --step and --checkpoint."
        )
    run = open_run(workspace, registry, name)
    with workspace.lock(name) as lock:
        state = load(scanned_again(run))
        if selection.name:
            latest = state.history.latest if selection.is_default else []  # archived or not
            first = (latest or on_record(name, state.history, selection, run.settings.commands))[0]
            rows = _with_its_save(state.history, first)
        else:
            saves = Saves(step=selection.step) if selection.is_given else saves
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
        return _with_its_save(history, last)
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


def _with_its_save(history: History, row: Version) -> list[Version]:
    return [row, *(v for v in history.save_of(row).versions if v.sound and v.id != row.id)]


def _with(a: Version, b: Version) -> bool:
    return (a.saved_at or 0) >= (b.saved_at or 0) and a.arrival >= b.arrival
