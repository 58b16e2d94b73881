"""`reject` and `accept`: a person's word on saves, kept in the archive for every machine."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptflow.archive.records import RULINGS, RulingRecord
from ckptflow.errors import UsageError
from ckptflow.formats.common.decoding import escape_non_utf8
from ckptflow.history.latest import is_newer
from ckptflow.history.parts import SaveParts
from ckptflow.lifecycle.catalog import write_catalog
from ckptflow.model.health import Ruling
from ckptflow.model.versions import Version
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
        rows = _select(name, [v for v in state.history.versions if v.status == "complete"], saves)
        if accept:  # not what an earlier attempt left at the same step
            rows = [row for row in rows if not row.diagnosis.given_up] or rows
        rows += _twins(rows, state.history.versions)
        keys = tuple(dict.fromkeys(key for row in rows for key in (row.save_key, row.id)))
        text = escape_non_utf8(reason) if reason else None
        is_open_ended = saves.from_step is not None and not accept and run.folder is None
        ruling = Ruling(accept, keys, text, workspace.now(), is_open_ended)
        lock.check()
        action = "accepted" if accept else "rejected"
        state.ledger.append(RULINGS, action, RulingRecord(*ruling))
        for row in rows:
            state.ledger.log(workspace.event(action, row))
        history = write_catalog(after_writing(state), lock).history
    return Ruled(name, rows, history.latest)


def _twins(rows: Sequence[Version], versions: Sequence[Version]) -> list[Version]:
    """The same weights under another name, such as last.ckpt."""
    steps: dict[int | None, set[int | None]] = {}
    for row in rows:
        steps.setdefault(row.values.weights_mark if row.values else None, set()).add(row.save.step)
    ids = {row.id for row in rows}
    return [
        row
        for row in versions
        if row.id not in ids and row.values and (mark := row.values.weights_mark) is not None
        if mark in steps and (row.save.step is None or {row.save.step, None} & steps[mark])
    ]


def _select(run: str, versions: Sequence[Version], saves: Saves) -> list[Version]:
    """Of the newest job that has any."""
    if saves.checkpoint is not None:
        return _whole_save(run, versions, saves.checkpoint.rstrip("/") or saves.checkpoint)
    numbered = [(row.save.step, row) for row in versions if row.save.step is not None]
    lowest = saves.from_step
    rows = [
        v for step, v in numbered if step == saves.step or (lowest is not None and step >= lowest)
    ]
    if not rows:
        steps = sorted({step for step, _ in numbered})[-5:]
        wanted = f"at step {saves.step}" if lowest is None else f"from step {lowest} on"
        raise UsageError(f"{run} has no save {wanted}. Its last steps: {some(steps) or 'none'}.")
    job = max(row.job for row in rows)
    rows = [row for row in rows if row.job == job]
    if lowest is None:
        return rows
    # A final model or a `last.pt` may have no step, and yet came after.
    last = max(rows, key=lambda row: (row.attempt, -(row.save.step or 0)))
    unnumbered = (v for v in versions if v.save.step is None and v.job == job)
    return [*rows, *(row for row in unnumbered if not is_newer(last, row) or _with(row, last))]


def _with(a: Version, b: Version) -> bool:
    return (a.saved_at or 0) >= (b.saved_at or 0) and (a.arrival or 0) >= (b.arrival or 0)


def _whole_save(run: str, versions: Sequence[Version], name: str) -> list[Version]:
    """The newest of that name, with its other ranks and parts."""
    if not (named := [row for row in versions if row.name == name]):
        hint = near_names(name, {row.name for row in versions})
        raise UsageError(f"{run} has no whole checkpoint {name!r}. {hint}")
    newest, save = named[-1], named[-1].save
    ranks = {
        row.save.rank: row
        for row in versions
        if save.family and (row.save.family, row.save.step) == (save.family, save.step)
    }
    rows = [newest, *ranks.values(), *SaveParts(versions).of(newest)]
    return list({row.id: row for row in rows}.values())
