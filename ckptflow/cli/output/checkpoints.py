"""One run's checkpoints, as `status` lists them."""

from ckptflow.catalog.rows import Row
from ckptflow.cli.output.tables import Column, print_fitted
from ckptflow.report import standing as words
from ckptflow.report.standing import marks_of
from ckptflow.text import figure, printable

_HEALTH_STYLES = {"good": "good", "suspect": "warning", "bad": "error"}
_LONGEST_METRIC = 16


def print_checkpoints(run: Row, rows: list[Row], limit: int | None) -> int:
    """The newest, and any that is marked or in trouble. Returns how many were left out."""
    first = len(rows) - (limit or len(rows))
    shown = [
        row
        for index, row in enumerate(rows)
        if index >= first or marks_of(row, run) or words.PLACES[row["whereabouts"]][0] == "error"
    ]
    places, health = [row["whereabouts"] for row in shown], [row["health"] for row in shown]
    where = [each.replace("writing", "unfinished") for each in places]  # its job may be dead
    styles = [_HEALTH_STYLES.get(each, "info") for each in health]
    times = [words.moment(None if r["time_source"] == "copied" else r["saved_at"]) for r in shown]
    metric = printable((run["best"] or {}).get("metric") or "")[-_LONGEST_METRIC:]
    values = [Column(metric, [figure(row["metric_value"]) for row in shown])] if metric else []
    table = [
        Column("CHECKPOINT", [printable(row["name"]) for row in shown], right=False),
        # A start of the version is enough for --version.
        Column("VERSION", [printable(row["version"]) for row in shown], right=False, least=6),
        Column("ATTEMPT", [words.number(row["attempt"]) for row in shown]),
        Column("STEP", [words.number(row["step"]) for row in shown], spare=1),
        *values,
        Column("HEALTH", [each or "-" for each in health], right=False, styles=styles),
        Column("SAVED (UTC)", times, right=False, spare=2),
        Column("SIZE", [words.size(row["size_bytes"]) for row in shown], spare=3),
        Column("WHERE", where, right=False, styles=[words.PLACES[each][0] for each in places]),
    ]
    print_fitted(table, [", ".join(marks_of(row, run)) for row in shown])
    return len(rows) - len(shown)
