"""From a config to the deployments that it asks for."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from prefect import Flow
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

from ckptflow.errors import UsageError
from ckptflow.flows.lifecycle import lifecycle
from ckptflow.flows.monitor import monitor
from ckptflow.flows.restore import restore
from ckptflow.flows.upload import upload
from ckptflow.flows.verify import verify
from ckptflow.settings import Settings, Source
from ckptflow.text import human_duration

Schedule = IntervalSchedule | CronSchedule
# Intervals count from here, not from the last start: daily restarts must not put off a daily job.
_ANCHOR = datetime(2020, 1, 1, tzinfo=UTC)
_TITLES = {
    lifecycle.name: "Archive new checkpoints",
    monitor.name: "Watch for stalled runs",
    restore.name: "Copy or restore a checkpoint",
    upload.name: "Help with uploads",
    verify.name: "Check the archive for damage",
}


@dataclass(frozen=True, slots=True)
class Planned:
    flow: Flow[..., Any]
    name: str
    parameters: dict[str, Any] = field(default_factory=dict)
    schedule: Schedule | None = None
    pool: str | None = None
    queue: str | None = None
    source: str | None = None  # its key

    @property
    def title(self) -> str:
        """What it does."""
        return _TITLES[self.flow.name] + (f": {self.source}" if self.source else "")

    @property
    def full_name(self) -> str:
        return f"{self.flow.name}/{self.name}"

    @property
    def when(self) -> str:
        if isinstance(self.schedule, CronSchedule):
            return f"at {self.schedule.cron} ({self.schedule.timezone or 'UTC'})"
        if self.schedule:
            return f"every {human_duration(self.schedule.interval.total_seconds())}"
        return "when a pass shares its uploads" if self.flow is upload else "on demand"


def plan(
    settings: Settings, config: Path, prefix: str = "", *, pool: str | None = None
) -> list[Planned]:
    """Without `pool`, for one machine. Raises on any mistake, with its key."""
    if not (settings.sources or settings.monitor_every):
        raise UsageError(
            f"{config}: has no [sources.NAME] table, so there is nothing to watch. To watch the "
            'archive alone, set monitor_every = "5m".'
        )
    _require_name("--prefix", prefix or "-")
    _require_name("--pool", pool or "-")
    prefix = prefix and f"{prefix}-"

    def named(flow: Flow[..., Any], subject: str) -> str:
        """The UI lists deployments by name. Scripts rely on lifecycle/KEY and restore/archive."""
        return f"{prefix}{flow.name}-{subject}"

    planned = [
        Planned(verify, named(verify, "archive"), {}, _interval(settings.verify_every), pool),
        Planned(restore, f"{prefix}archive", pool=pool),
    ]
    if every := settings.monitor_every:
        planned.append(Planned(monitor, named(monitor, "archive"), {}, _interval(every), pool))
    for key, source in settings.sources.items():
        where = f"{config}: sources.{key}"
        for suffix, name in (("", key), (".pool", source.pool), (".queue", source.queue)):
            _require_name(where + suffix, "-" if name is None else name)
        name, parameters = prefix + key, dict[str, Any](sources=[key])
        place = (source.pool or pool, source.queue) if pool else (None, None)
        for_source = partial(Planned, pool=place[0], queue=place[1], source=key)
        if pool:
            parameters["share_with"] = f"{upload.name}/{named(upload, key)}"
            planned.append(for_source(upload, named(upload, key)))
        if place != (pool, None):  # only its own workers can write to its disk
            planned.append(for_source(restore, named(restore, key)))
        schedule = _schedule(source, where)
        planned.append(for_source(lifecycle, name, parameters=parameters, schedule=schedule))
    return sorted(planned, key=lambda each: each.full_name)


def _require_name(where: str, name: str) -> None:
    if not re.fullmatch(r"[\w-]+( [\w-]+|\.[\w-]+)*", name) or name.endswith(".py"):
        raise UsageError(
            f"{where}: {name!r} cannot be a name in Prefect. Use letters, digits and dashes."
        )


def _interval(seconds: float) -> IntervalSchedule:
    return IntervalSchedule(interval=timedelta(seconds=seconds), anchor_date=_ANCHOR)


def _schedule(source: Source, where: str) -> Schedule | None:
    if source.cron is None:
        return _interval(source.every) if source.every else None
    try:
        CronSchedule(cron=source.cron)
    except ValueError:
        raise UsageError(
            f'{where}.cron: {source.cron!r} is not a valid cron line, such as "*/10 * * * *".'
        ) from None
    try:
        return CronSchedule(cron=source.cron, timezone=source.timezone)
    except ValueError:
        raise UsageError(f"{where}.timezone: Prefect does not know {source.timezone!r}.") from None
