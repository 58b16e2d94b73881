"""`status` in Prometheus' text format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from ckptflow.catalog.rows import Row
from ckptflow.model.findings import WORST_FIRST
from ckptflow.report.standing import LEVELS, level_of
from ckptflow.text import printable

Reading = Callable[[Row], float | None]  # None leaves the run out


def _column(name: str, factor: float = 1) -> Reading:
    return lambda run: None if run[name] is None else run[name] * factor


def _time(name: str) -> Reading:
    return lambda run: run[name] and run[name].timestamp()


_GAUGES: dict[str, tuple[str, Reading]] = {
    "level": (
        "The worst that is open: 0 nothing, 1 info, 2 warning, 3 error.",
        lambda run: LEVELS.index(level_of(run)),
    ),
    "stalled": ("1 if the run is overdue by its own cadence.", _column("stalled")),
    "rolled_back": ("1 if the run resumes from an earlier save.", _column("rolled_back")),
    "latest_step": ("The step to resume from.", _column("latest_step")),
    "last_save_timestamp_seconds": ("When the run last saved.", _time("last_saved_at")),
    "last_seen_timestamp_seconds": (
        "When a command last recorded a change in the run's folder.",
        _time("last_seen_at"),
    ),
    "save_interval_seconds": ("The recent time between saves.", _column("cadence_seconds")),
    "archived_checkpoints": ("Versions with a sound archived copy.", _column("archived")),
    "unsafe_checkpoints": ("Whole versions without one.", _column("not_safe")),
    "uncataloged_checkpoints": ("Archived since the last pass.", _column("uncataloged")),
    "disk_bytes": ("The size of the versions on disk when last seen.", _column("bytes_on_disk")),
    "archived_bytes": ("The size of the archived versions.", _column("bytes_archived")),
    "stored_bytes": ("What they take up in the archive.", _column("bytes_stored")),
    "unsafe_bytes": ("The size of the versions that are not safe.", _column("bytes_not_safe")),
    "down_seconds": ("The time in pauses and before restarts.", _column("down_hours", 3600)),
    "redone_seconds": ("The time of the work that was done twice.", _column("redone_hours", 3600)),
    "useful_ratio": ("The share of the time neither down nor redone.", _column("useful_share")),
    "lost_seconds": ("The time lost in pauses.", _column("lost_hours", 3600)),
    "goodput_ratio": ("The share of the time that was not paused.", _column("goodput")),
}


@dataclass(frozen=True, slots=True)
class _Runs:
    runs: Sequence[Row]

    def collect(self) -> Iterator[Metric]:
        named = [(printable(run["run"]), run) for run in self.runs]
        yield GaugeMetricFamily("ckptflow_runs", "How many runs there are.", len(named))
        for suffix, (meaning, read) in _GAUGES.items():
            gauge = _gauge(suffix, meaning)
            for name, run in named:
                if (value := read(run)) is not None:
                    gauge.add_metric([name], value)
            yield gauge
        totals = _gauge("open_findings", "Open findings by severity.", "severity")
        kinds = _gauge("open_findings_by_kind", "Open findings by kind.", "kind", "severity")
        best = _gauge("best_value", "The best checkpoint's metric.", "metric")
        for name, run in named:
            for severity in WORST_FIRST:
                counts = (k["count"] for k in run["open_kinds"] if k["severity"] == severity)
                totals.add_metric([name, severity], sum(counts))
            for each in run["open_kinds"]:
                kinds.add_metric([name, printable(each["kind"]), each["severity"]], each["count"])
            if run["best"] and run["best"]["value"] is not None:
                best.add_metric([name, printable(run["best"]["metric"])], run["best"]["value"])
        yield from (totals, kinds, best)


def _gauge(suffix: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"ckptflow_run_{suffix}", meaning, labels=["run", *labels])


def print_metrics(runs: Sequence[Row]) -> None:
    print(generate_latest(_Runs(runs)).decode(), end="")
