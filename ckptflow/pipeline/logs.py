"""`metrics_from`: gives saves their values from the run's logs, as a part of the catalog stage."""

from dataclasses import replace
from typing import NamedTuple

from ckptflow.archive.layout import short_hash
from ckptflow.catalog.last_pass import LogsRead
from ckptflow.errors import UsageError
from ckptflow.log import log
from ckptflow.model.logs import Omissions
from ckptflow.pipeline.scores import with_new_scores
from ckptflow.rules.logs.joining import Joined, join
from ckptflow.runs.loading import merged_again
from ckptflow.runs.logs import logs_of, open_logs
from ckptflow.runs.skipping import logs_read, saves_digest
from ckptflow.runs.state import RunState


class Reading(NamedTuple):
    joined: list[Joined]
    note: LogsRead


def read_logs(state: RunState) -> Reading | None:
    """None if logs and saves are as they were. It may take long, so it is not for under a lock."""
    run = state.run
    if not (run.folder and run.settings.metrics_from) or run.scan.only:
        return None
    logs, before = logs_of(run.folder), logs_read(run, state.last_pass)
    note = LogsRead(run.workspace.place(run.scan.origin), logs.digest, saves_digest(state))
    if before and (before.files, before.saves) == (note.files, note.saves):
        return None
    omissions, errors = Omissions(), [logs.error] if logs.error else []
    opened = open_logs(logs.files, omissions, errors, may_grow=True)
    wanted = run.settings.policy_metrics
    joined = join(run.name, state.history, opened, omissions, wanted=wanted, is_logged=True)
    said = short_hash(errors, [(each.why, each.metrics) for each in omissions])
    if not before or before.said != said:
        for error in errors:
            log.warning(f"{run.name}: metrics_from: {error}")
        for each in omissions:
            say = log.info if set(wanted).isdisjoint(each.metrics) else log.warning
            say(f"{run.name}: metrics_from: {each}")
    may_pass = not all(isinstance(error, UsageError) for error in errors)
    note = replace(note, files="" if may_pass else note.files, is_unread=bool(errors), said=said)
    return Reading(joined, note)


def with_reading(state: RunState, reading: Reading | None) -> RunState:
    """Needs the run's lock, and `write_catalog` after it."""
    if reading is None:
        return state
    others = (each for each in state.last_pass.logs if each.place != reading.note.place)
    state = replace(state, last_pass=replace(state.last_pass, logs=(*others, reading.note)))
    rows = ((state.history.version(row.id), values) for row, values in reading.joined)
    saves = [(row, values) for row, values in rows if row]
    scored = with_new_scores(state, saves, is_logged=True) if saves else state
    return merged_again(state) if scored is state else scored
