"""A run's history as Arrow tables, and back. Most columns are the record's field of that name."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import msgspec
import pyarrow as pa

from ckptflow.catalog.arrays import array_of
from ckptflow.catalog.file_lists import FileList, as_slimmed
from ckptflow.catalog.rows import Row
from ckptflow.catalog.schemas import SCHEMAS, TIME
from ckptflow.catalog.spelling import PATH_COLUMNS, exact, spelled
from ckptflow.catalog.start_rows import start_rows
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, Mode, Problem
from ckptflow.model.findings import Finding
from ckptflow.model.health import Diagnosis
from ckptflow.model.history import Choice, Event, History
from ckptflow.model.labels import Score
from ckptflow.model.tensors import Figures
from ckptflow.model.values import Values
from ckptflow.model.versions import Place, Presence, Version

_OF_A_CHECKPOINT = [name for name in Checkpoint._fields if name in SCHEMAS["checkpoints"].names]
_OF_A_VERSION = [name for name in Version._fields if name in SCHEMAS["checkpoints"].names]
_VALUES = msgspec.json.Decoder(Values)
Getters = dict[str, Callable[[Any], Any]]


def _source_path(row: Version) -> str:
    return row.place.path if row.name == FINAL_MODEL else f"{row.place.path}/{row.name}"


def _summary(values: Values) -> str:
    brief = dataclasses.replace(values, figures="") if values.figures else values
    return msgspec.json.encode(brief).decode()


_CHECKPOINT: Getters = {
    **{name: attrgetter(f"checkpoint.{name}") for name in _OF_A_CHECKPOINT},
    "version": attrgetter("id"),
    "start_id": attrgetter("start"),
    "from_parent": attrgetter("is_copy"),
    "host": attrgetter("place.host"),
    "run_path": attrgetter("place.path"),
    "source_path": _source_path,
    "file_count": lambda row: len(row.checkpoint.files),
    "size_bytes": attrgetter("size"),
    "lacked": lambda row: json.dumps(row.lacked) if row.lacked else None,
    "health_reason": attrgetter("diagnosis.reason"),
    "parameter_count": lambda row: row.values and row.values.parameters,
    "parameter_norm": lambda row: row.values and row.values.norm,
    "tensor_summary": lambda row: row.values and _summary(row.values),
    "inherited_bytes": lambda row: row.inherited_bytes if row.stored else None,
    "slimmed_at": lambda row: row.slimming and row.slimming.at,
}


def _table(name: str, run: str, records: Sequence[Any], getters: Getters) -> pa.Table:
    schema = SCHEMAS[name]
    columns = [array_of([run] * len(records), pa.string())]
    for column in list(schema)[1:]:
        values = list(map(getters.get(column.name, attrgetter(column.name)), records))
        if column.type == TIME:
            values = [None if time is None else round(time * 1e6) for time in values]
        elif column.name in PATH_COLUMNS:
            values = spelled(values)
        columns.append(array_of(values, column.type))
    return pa.Table.from_arrays(columns, schema=schema)


def _table_of_rows(name: str, run: str, rows: Sequence[Row]) -> pa.Table:
    return _table(name, run, rows, {key: methodcaller("get", key) for key in SCHEMAS[name].names})


def checkpoints_table(run: str, versions: Sequence[Version]) -> pa.Table:
    late, first_after = set(), dict[str, int]()
    for row in (each for each in reversed(versions) if each.sound):
        if first_after.get(row.series, row.arrival) < row.arrival:
            late.add(row.id)
        else:
            first_after[row.series] = row.arrival
    return _table("checkpoints", run, versions, _CHECKPOINT | {"outvoted": lambda v: v.id in late})


def findings_table(run: str, findings: Sequence[Finding]) -> pa.Table:
    """To queries, one that is acknowledged is closed."""
    closed: Getters = {"resolved_at": lambda each: each.resolved_at or each.acknowledged_at}
    return _table("findings", run, findings, closed)


def tensors_table(run: str, found: Sequence[tuple[Version, Sequence[Figures]]]) -> pa.Table:
    schema, figures = SCHEMAS["tensors"], [each for _, own in found for each in own]
    rows = [row for row, own in found for _ in own]
    columns: dict[str, list[Any]] = {"run": [run] * len(rows), "version": [v.id for v in rows]}
    columns["step"] = [row.step for row in rows]
    columns |= {name: [each[at] for each in figures] for at, name in enumerate(Figures._fields)}
    return pa.Table.from_arrays([array_of(columns[f.name], f.type) for f in schema], schema=schema)


def _name_rows(history: History) -> list[Row]:
    rows, current = list[Row](), dict[str, Row]()
    for name, versions, at, user, host in history.namings:
        current.pop(name, {})["removed_at"] = at
        if versions:
            row = history.version(versions[0])
            current[name] = {"name": name, "version": versions[0], "named_at": at}
            current[name] |= {"user": user, "host": host}
            current[name] |= {"checkpoint": row.name, "step": row.step} if row else {}
            rows.append(current[name])
    return rows


def to_tables(run: str, history: History) -> dict[str, pa.Table]:
    """All but `files` and `tensors`, in the order to write them: `checkpoints` comes last."""
    metrics: list[Row] = [
        {"name": row.name, "version": row.id, "step": row.step}
        | {
            "metric": metric,
            "value": value,
            "mode": modes.get(metric),
            "is_score": metric in scored,
        }
        for row in history.versions
        for modes, scored in [(row.modes, {each.metric for each in row.scores})]
        for metric, value in row.metrics.items()
    ]
    return {
        "starts": _table_of_rows("starts", run, start_rows(run, history)),
        "names": _table_of_rows("names", run, _name_rows(history)),
        "metrics": _table_of_rows("metrics", run, metrics),
        "findings": findings_table(run, history.findings),
        "events": _table("events", run, history.events, {}),
        "checkpoints": checkpoints_table(run, history.versions),
    }


def _rows(table: pa.Table, *names: str) -> Iterator[Row]:
    columns = []
    for name in names:
        if (column := table[name]).type == TIME:
            micros = (at for chunk in column.chunks for at in chunk.view(pa.int64()).to_pylist())
            columns.append([None if at is None else at / 1e6 for at in micros])
        else:
            values = column.to_pylist()
            columns.append(exact(values) if name in PATH_COLUMNS else values)
    return (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def _findings_in(table: pa.Table) -> Iterator[Finding]:
    for row in _rows(table, *(field.name for field in dataclasses.fields(Finding))):
        still_holds = row["resolved_at"] == row["acknowledged_at"]
        yield Finding(**row | {"resolved_at": None} if still_holds else row)


def _versions_in(
    table: pa.Table, metrics: pa.Table, lists: Mapping[str, FileList]
) -> Iterator[Version]:
    values, modes = dict[str, list[tuple[str, float]]](), dict[str, list[tuple[str, Mode]]]()
    scores: dict[str, list[Score]] = {}
    for row in _rows(metrics, "version", "metric", "value", "mode", "is_score"):
        if row["is_score"]:
            score = Score(row["metric"], row["value"], row["mode"])
            scores.setdefault(row["version"], []).append(score)
            continue
        values.setdefault(row["version"], []).append((row["metric"], row["value"]))
        if row["mode"]:
            modes.setdefault(row["version"], []).append((row["metric"], row["mode"]))
    for of_checkpoint, of_version, row in zip(
        _rows(table, *_OF_A_CHECKPOINT),
        _rows(table, *_OF_A_VERSION),
        _rows(
            table,
            *("version", "start_id", "host", "run_path", "on_disk", "nonfinite", "health"),
            *("health_reason", "tensor_summary", "stored_bytes", "slimmed_at", "file_count"),
            "size_bytes",
        ),
        strict=True,
    ):
        files, digests = lists.get(row["version"], FileList())
        checkpoint = Checkpoint(
            **of_checkpoint,
            recorded_at=of_version["saved_at"] if of_version["time_source"] == "recorded" else None,
            files=files,
            metrics=tuple(values.get(row["version"], ())),
            modes=tuple(modes.get(row["version"], ())),
            notes=(Problem("nonfinite_metric", row["nonfinite"]),) if row["nonfinite"] else (),
        )
        if of_version["compressed"] and row["stored_bytes"] is not None:
            of_version["added_bytes"] = row["stored_bytes"] - of_version["inherited_bytes"]
        else:
            of_version["inherited_bytes"] = 0
        if (summary := row["tensor_summary"]) or row["health"]:
            of_version["values"] = _VALUES.decode(summary) if summary else None
            of_version["diagnosis"] = Diagnosis(row["health"], row["health_reason"])
        of_version["presence"] = (Presence(Place(row["host"], row["run_path"]), row["on_disk"]),)
        of_version["start"] = row["start_id"] or ""
        of_version["lacked"] = tuple(json.loads(lacked)) if (lacked := of_version["lacked"]) else ()
        of_version["scores"] = tuple(scores.get(row["version"], ()))
        version = Version(row["version"], checkpoint, digests=digests, **of_version)
        if row["slimmed_at"] is not None:
            version = as_slimmed(version, row["slimmed_at"], row["file_count"], row["size_bytes"])
        yield version


def from_tables(tables: dict[str, pa.Table], lists: Mapping[str, FileList]) -> History:
    versions = tuple(_versions_in(tables["checkpoints"], tables["metrics"], lists))
    return History(
        versions=versions,
        findings=tuple(_findings_in(tables["findings"])),
        choice=Choice([row for row in versions if row.is_latest]),
        events=tuple(Event(**row) for row in _rows(tables["events"], *Event._fields)),
    )
