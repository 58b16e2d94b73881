"""A run's history as Arrow tables, and back."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import msgspec
import pyarrow as pa

from ckptflow.catalog.arrays import array_of
from ckptflow.catalog.file_lists import FileList, as_slimmed
from ckptflow.catalog.schemas import SCHEMAS, TIME
from ckptflow.catalog.spelling import PATH_COLUMNS, exact, spelled
from ckptflow.catalog.start_rows import start_rows
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, Mode, Problem
from ckptflow.model.findings import Finding
from ckptflow.model.health import Diagnosis
from ckptflow.model.history import Choice, Event, History
from ckptflow.model.values import Values
from ckptflow.model.versions import Place, Presence, Version

_FROM_SAVE = (
    *("name", "format", "series", "step", "step_kind", "epoch", "rank", "resumable"),
    *("world_size", "family", "revision", "best", "final_step", "is_folder", "staging"),
    *("listed", "written_last"),
)
_FROM_VERSION = (
    *("status", "saved_at", "time_source", "sequence", "attempt", "is_latest"),
    *("archive_uri", "archived_at", "expired_at", "pinned", "damaged"),
    *("arrival", "first_seen", "job", "writer", "save_id"),
)
Getters = dict[str, Callable[[Any], Any]]


def _source_path(row: Version) -> str:
    return row.place.path if row.name == FINAL_MODEL else f"{row.place.path}/{row.name}"


_CHECKPOINT: Getters = {
    **{name: attrgetter(f"checkpoint.{name}") for name in _FROM_SAVE},
    **{name: attrgetter(name) for name in _FROM_VERSION},
    "version": attrgetter("id"),
    "start_id": attrgetter("start"),
    "on_disk": attrgetter("on_disk"),
    "host": attrgetter("place.host"),
    "run_path": attrgetter("place.path"),
    "source_path": _source_path,
    "file_count": lambda row: len(row.checkpoint.files),
    "size_bytes": attrgetter("size"),
    "lacked": lambda row: json.dumps(row.lacked) if row.lacked else None,
    "nonfinite": attrgetter("nonfinite"),
    "health": attrgetter("health"),
    "health_reason": attrgetter("diagnosis.reason"),
    "parameter_count": lambda row: row.values and row.values.parameters,
    "parameter_norm": lambda row: row.values and row.values.norm,
    "tensor_summary": lambda row: row.values and msgspec.json.encode(row.values).decode(),
    **{name: attrgetter(name) for name in ("compressed", "stored_bytes")},
    "inherited_bytes": lambda row: row.inherited_bytes if row.stored else None,
    "slimmed_at": lambda row: row.slimming and row.slimming.at,
}


def _table(name: str, run: str, rows: Sequence[Any], getters: Getters) -> pa.Table:
    schema = SCHEMAS[name]
    columns = [array_of([run] * len(rows), pa.string())]
    for column in list(schema)[1:]:
        values = list(map(getters[column.name], rows))
        if column.type == TIME:
            values = [None if time is None else round(time * 1e6) for time in values]
        elif column.name in PATH_COLUMNS:
            values = spelled(values)
        columns.append(array_of(values, column.type))
    return pa.Table.from_arrays(columns, schema=schema)


def _by_name(table: str) -> Getters:
    return {name: attrgetter(name) for name in SCHEMAS[table].names}


def _by_position(table: str) -> Getters:
    return {name: itemgetter(index) for index, name in enumerate(SCHEMAS[table].names[1:])}


def checkpoints_table(run: str, versions: Sequence[Version]) -> pa.Table:
    late, first_after = set(), dict[str, int]()
    for row in (each for each in reversed(versions) if each.sound):
        arrival = first_after[row.series] = min(
            row.arrival, first_after.get(row.series, row.arrival)
        )
        late |= {row.id} if arrival < row.arrival else set()
    return _table("checkpoints", run, versions, _CHECKPOINT | {"outvoted": lambda v: v.id in late})


def findings_table(run: str, findings: Sequence[Finding]) -> pa.Table:
    """To queries, one that is acknowledged is closed."""
    closed: Getters = {"resolved_at": lambda each: each.resolved_at or each.acknowledged_at}
    return _table("findings", run, findings, _by_name("findings") | closed)


def _findings_in(table: pa.Table) -> Iterator[Finding]:
    names = [field.name for field in dataclasses.fields(Finding)]
    for each in _records(table, *names):
        still_holds = each["resolved_at"] == each["acknowledged_at"]
        yield Finding(**each | {"resolved_at": None} if still_holds else each)


def to_tables(run: str, history: History) -> dict[str, pa.Table]:
    """All but `files`, in the order to write them: a checkpoint's row comes after the others."""
    metrics = [
        (row.name, row.id, row.step, metric, value, dict(row.checkpoint.modes).get(metric))
        for row in history.versions
        for metric, value in row.checkpoint.metrics
    ]
    by_key: Getters = {name: methodcaller("get", name) for name in SCHEMAS["starts"].names}
    return {
        "starts": _table("starts", run, start_rows(run, history), by_key),
        "metrics": _table("metrics", run, metrics, _by_position("metrics")),
        "findings": findings_table(run, history.findings),
        "events": _table("events", run, history.events, _by_name("events")),
        "checkpoints": checkpoints_table(run, history.versions),
    }


def _rows(table: pa.Table, *names: str) -> Iterator[tuple[Any, ...]]:
    columns = []
    for name in names:
        column = table[name]
        if column.type == TIME:
            micros = [
                time for chunk in column.chunks for time in chunk.view(pa.int64()).to_pylist()
            ]
            columns.append([None if time is None else time / 1e6 for time in micros])
        elif name in PATH_COLUMNS:
            columns.append(exact(column.to_pylist()))
        else:
            columns.append(column.to_pylist())
    return zip(*columns, strict=True)


def _records(table: pa.Table, *names: str) -> Iterator[dict[str, Any]]:
    return (dict(zip(names, row, strict=True)) for row in _rows(table, *names))


def _with_health(versions: list[Version], checkpoints: pa.Table) -> list[Version]:
    decoder, rows = msgspec.json.Decoder(Values), list(versions)
    columns = _rows(checkpoints, "health", "health_reason", "tensor_summary")
    for index, (health, reason, summary) in enumerate(columns):
        if health or summary:
            values = decoder.decode(summary) if summary else None
            rows[index] = rows[index]._replace(values=values, diagnosis=Diagnosis(health, reason))
    return rows


def _with_storage(versions: list[Version], checkpoints: pa.Table) -> list[Version]:
    rows = list(versions)
    names = (
        "compressed",
        "stored_bytes",
        "inherited_bytes",
        "slimmed_at",
        "file_count",
        "size_bytes",
    )
    for index, (compressed, stored, inherited, at, *left) in enumerate(_rows(checkpoints, *names)):
        if compressed:
            added = None if stored is None else stored - inherited
            rows[index] = rows[index]._replace(
                compressed=True, added_bytes=added, inherited_bytes=inherited or 0
            )
        if at is not None:
            rows[index] = as_slimmed(rows[index], at, *left)
    return rows


def from_tables(tables: dict[str, pa.Table], lists: Mapping[str, FileList]) -> History:
    metrics: dict[str, list[tuple[str, float]]] = {}
    for version_id, metric, value in _rows(tables["metrics"], "version", "metric", "value"):
        metrics.setdefault(version_id, []).append((metric, value))
    modes: dict[str, list[tuple[str, Mode]]] = {}
    for version_id, metric, mode in _rows(tables["metrics"], "version", "metric", "mode"):
        modes.setdefault(version_id, []).extend([(metric, mode)] if mode else ())
    checkpoints = tables["checkpoints"]
    versions = []
    for (version_id, host, path, on_disk, nonfinite), of_save, of_version in zip(
        _rows(checkpoints, "version", "host", "run_path", "on_disk", "nonfinite"),
        _records(checkpoints, *_FROM_SAVE),
        _records(checkpoints, *_FROM_VERSION, "start_id", "lacked"),
        strict=True,
    ):
        files, hashes = lists.get(version_id, FileList())
        save = Checkpoint(
            **of_save,
            recorded_at=of_version["saved_at"] if of_version["time_source"] == "recorded" else None,
            files=files,
            metrics=tuple(metrics.get(version_id, ())),
            modes=tuple(modes.get(version_id, ())),
            notes=(Problem("nonfinite_metric", nonfinite),) if nonfinite else (),
        )
        presence = (Presence(Place(host, path), on_disk),)
        of_version["start"] = of_version.pop("start_id", None) or ""
        lacked = of_version["lacked"]
        of_version["lacked"] = tuple(json.loads(lacked)) if lacked else ()
        versions.append(Version(version_id, save, presence=presence, digests=hashes, **of_version))
    return History(
        versions=tuple(_with_health(_with_storage(versions, checkpoints), checkpoints)),
        findings=tuple(_findings_in(tables["findings"])),
        choice=Choice([row for row in versions if row.is_latest]),
        events=tuple(Event(*row) for row in _rows(tables["events"], *Event._fields)),
    )
