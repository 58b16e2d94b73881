"""Each run's row with what the view `runs` lacks: why it needs attention, its best, its folder."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING

from ckptflow.catalog.rows import Row, fetch_rows
from ckptflow.catalog.spelling import exact
from ckptflow.model.advice import Advised, Adviser, Entry, fetch_a_copy
from ckptflow.model.command_lines import CommandLines
from ckptflow.model.findings import Finding
from ckptflow.model.nodes import Node
from ckptflow.model.versions import Place
from ckptflow.report.freshness import Fresh
from ckptflow.report.standing import EXTREMES, WHEREABOUTS, by_urgency, reasons, standing
from ckptflow.rules.best import choose_best, given_mode
from ckptflow.rules.ranking import well_known_mode
from ckptflow.runs.advising import folder_and_node

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

TABLES = ("runs", "metrics")  # what `run_rows` needs
_NEWNESS = "(coalesce(job, 0), coalesce(arrival, 0), attempt, coalesce(step, -1), sequence)"
_CANDIDATES = """
    SELECT * FROM saves
    WHERE status = 'complete' AND health IS DISTINCT FROM 'bad'
        AND whereabouts NOT IN ('gone', 'expired', 'disk absent')
        AND (on_disk OR NOT damaged)
"""
_FACTS = """
    SELECT
        run,
        arg_max({'host': host, 'path': run_path, 'writer': writer, 'version': version},
            (coalesce(arrival, 0), on_disk, coalesce(epoch(saved_at), 0)))
            FILTER (NOT listed) AS last_saved,
        arg_max(best, newness) FILTER (status = 'complete') AS trainers_best,
        epoch(greatest(max(archived_at), max(first_seen))) AS seen_at,
        count(*) FILTER (on_disk AND whereabouts IN ('disk absent', 'archive only')) AS absent,
        count(*) FILTER (whereabouts = 'expired') AS expired,
        count(*) FILTER (whereabouts = 'gone') AS gone
    FROM saves GROUP BY run
"""
_LAST_GOOD = f"""
    SELECT run, name, version, step FROM ({_CANDIDATES})
    WHERE health IS DISTINCT FROM 'suspect' AND resumable IS NOT false
    QUALIFY row_number() OVER (PARTITION BY run ORDER BY is_latest DESC, newness DESC) = 1
"""
# Of equals the later one is better, and one that can be fetched before one that cannot.
_LEADERS = f"""
    SELECT run, metric, min(value) AS min_value, max(value) AS max_value,
        arg_max(version, (-value, archive_uri IS NOT NULL, newness)) AS min,
        arg_max(version, (value, archive_uri IS NOT NULL, newness)) AS max,
        arg_max(mode, newness) AS trainers_mode
    FROM metrics JOIN ({_CANDIDATES}) USING (run, version)
    WHERE isfinite(value) GROUP BY run, metric
"""
_NAMED_BEST = f"""
    SELECT run, arg_max(version, newness) AS version
    FROM ({_CANDIDATES}) JOIN ({_FACTS}) USING (run)
    WHERE name = trainers_best GROUP BY run
"""
_BEST = """
    SELECT s.run, s.name, s.version, s.step, b.metric, value, whereabouts,
        coalesce(if(damaged, NULL, archive_uri), concat_ws(':', host, source_path)) AS address,
        archive_uri IS NOT NULL AND NOT damaged AS is_safe
    FROM (VALUES {}) b (run, version, metric)
    JOIN saves s USING (run, version)
    LEFT JOIN metrics m ON m.run = b.run AND m.version = b.version AND m.metric = b.metric
"""
_HELD = """
    SELECT run, fork, name AS checkpoint, step
    FROM (VALUES {}) held (run, fork, version) JOIN saves USING (run, version)
"""
_OPEN_KINDS = """
    SELECT run, kind, severity, count(*) AS count,
        arg_max(message, coalesce(occurred_at, first_seen, 'epoch')) AS message
    FROM findings WHERE resolved_at IS NULL GROUP BY ALL ORDER BY run, kind
"""


def run_rows(
    connection: "Connection", commands: CommandLines, fresh: Mapping[str, Fresh]
) -> list[Row]:
    """The most urgent first. It leaves the view `saves`: `checkpoints` with their `whereabouts`."""
    connection.execute(
        f"CREATE VIEW saves AS SELECT *, {WHEREABOUTS} AS whereabouts, {_NEWNESS} AS newness "
        "FROM checkpoints"
    )
    facts, good = (by_run(connection, query) for query in (_FACTS, _LAST_GOOD))
    kinds, best = by_run(connection, _OPEN_KINDS), _best_saves(connection, commands, fresh)
    rows = []
    for run in fetch_rows(connection.sql("FROM runs")):
        name, known = run["run"], fresh.get(run["run"], Fresh())
        own, found = next(iter(facts.get(name, ())), {}), kinds.get(name, [])
        seen_at = max(filter(None, (known.seen_at, own.get("seen_at"))), default=None)
        folder, node = None if own else known.folder, None
        if last := own.get("last_saved"):
            place = Place(last["host"], *exact([last["path"]]))
            folder, node = folder_and_node(known.run, last["version"], place, last["writer"])
        run |= {
            "state": standing(run).label,
            "why": reasons(run, found),
            "open_kinds": [{k: each[k] for k in ("kind", "severity", "count")} for each in found],
            "last_seen_at": seen_at and datetime.fromtimestamp(seen_at, UTC),
            "uncataloged": known.uncataloged,
            **{count: own.get(count, 0) for count in ("absent", "expired", "gone")},
            "host": folder and folder.host,
            "folder": folder and folder.path,
            "nodes": node and node.total,
            "best": best.get(name),
            "last_good": next(iter(good.get(name, ())), None),
        }
        rows.append(run)
    return by_urgency(rows)


def advice_by_kind(
    commands: CommandLines, run: Row, findings: Sequence[Row], saves: Iterable[Row]
) -> dict[str, Advised]:
    """`findings` are the open ones, each with its `time` in seconds."""
    fields = ("series", "name", "version", "step", "kind", "message", "origin", "severity")
    adviser = Adviser(
        commands,
        run["run"],
        Place(run["host"], run["folder"]) if run["folder"] else None,
        Node(0, run["nodes"]) if run["nodes"] else None,
        [Finding(**{name: f[name] for name in fields}, occurred_at=f["time"]) for f in findings],
        map(_entry, saves),
        can_resume=run["latest_name"] is not None,
    )
    return adviser.by_kind(not_safe=bool(run["not_safe"]))


def _entry(row: Row) -> Entry:
    is_restorable = row["whereabouts"] in ("archive only", "disk + archive")
    step = None if row["step"] is None or math.isnan(row["step"]) else int(row["step"])
    return Entry(
        row["series"],
        row["name"],
        row["version"],
        row["status"],
        row["health"],
        is_restorable,
        step,
    )


def add_kin(connection: "Connection", runs: Sequence[Row], fresh: Mapping[str, Fresh]) -> None:
    """Gives rows of `run_rows` their `forks` and their `names`, which needs that table."""
    forks: dict[str, dict[str, Row]] = {run["run"]: {} for run in runs}
    for run in (each for each in runs if each["parent_run"] in forks):
        save = {"checkpoint": run["parent_name"], "step": run["parent_step"]}
        forks[run["parent_run"]][run["run"]] = {"fork": run["run"]} | save
    # Of forks whose rows were not read, the archive knows.
    held = [(run, *each) for run in forks for each in fresh.get(run, Fresh()).forks.items()]
    for name, rows in by_run(connection, _HELD.format(_values(held))).items() if held else ():
        forks[name] = {row["fork"]: row for row in rows} | forks[name]
    names = by_run(connection, "FROM names ORDER BY name, named_at DESC")
    for run in runs:
        run["forks"] = [fork for _, fork in sorted(forks[run["run"]].items())]
        run["names"] = names.get(run["run"], [])


def leaders(connection: "Connection", fresh: Mapping[str, Fresh]) -> dict[str, list[Row]]:
    """The versions at both ends of each metric, and its `mode` if anything tells that."""
    found, known = by_run(connection, _LEADERS), cache(well_known_mode)
    for run, rows in found.items():
        policy = fresh.get(run, Fresh()).policy
        for row in rows:
            name = row["metric"]
            row["mode"] = given_mode(name, policy) or row["trainers_mode"] or known(name)
    return found


def _values(rows: Iterable[Iterable[str | None]]) -> str:
    return ", ".join(f"({', '.join(map(sql_text, row))})" for row in rows)


def by_run(connection: "Connection", query: str) -> dict[str, list[Row]]:
    runs: dict[str, list[Row]] = {}
    for row in fetch_rows(connection.sql(query)):
        runs.setdefault(row.pop("run"), []).append(row)
    return runs


def _best_saves(
    connection: "Connection", commands: CommandLines, fresh: Mapping[str, Fresh]
) -> dict[str, Row]:
    ends, named, chosen = leaders(connection, fresh), by_run(connection, _NAMED_BEST), {}
    rivals = {}  # where the trainer's choice is not the best by the metric
    for run in ends.keys() | named.keys():
        policy = fresh.get(run, Fresh()).policy
        own = {row["metric"]: row[row["mode"]] for row in ends.get(run, ()) if row["mode"]}
        modes = {row["metric"]: row["mode"] for row in ends.get(run, ())}
        trainers = named[run][0]["version"] if run in named else None
        if best := choose_best(own, trainers, policy):
            chosen[run] = best
            if best.metric and own[best.metric] != best.version:
                extreme = EXTREMES[modes[best.metric]]
                rivals[run] = {"version": own[best.metric], "mark": f"{extreme} {best.metric}"}
    if not chosen:
        return {}
    values = _values((run, best.version, best.metric) for run, best in chosen.items())
    found = {run: rows[0] for run, rows in by_run(connection, _BEST.format(values)).items()}
    for run, row in found.items():
        can_be_fetched = row.pop("is_safe")
        row["named_by_trainer"] = chosen[run].is_the_trainers
        row["by_metric"] = rivals.get(run)
        copy = fetch_a_copy(commands, run, row["name"], row["version"])
        row["command"] = copy if can_be_fetched else None
    return found


def sql_text(value: str | None) -> str:
    """As a literal, since DuckDB imports pandas to bind a parameter."""
    return "NULL::VARCHAR" if value is None else f"decode(unhex('{value.encode().hex()}'))"
