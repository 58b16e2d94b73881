"""The settings, as plain values. `config` fills them from flags, variables and a file."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal

from ckptflow.model.checkpoints import Mode
from ckptflow.model.command_lines import CommandLines
from ckptflow.model.findings import SEVERITIES, Severity
from ckptflow.model.starts import LEASE
from ckptflow.text import (
    parse_duration,
    parse_period,
    parse_rate,
    parse_share,
    parse_size,
    parse_whole,
)

FailOn = Literal["info", "warning", "error", "never"]
OnBad = Literal["fall-back", "stop", "ignore"]

DEFAULT_ARCHIVE = "ckptflow-archive"


class _ParsedBy:
    """Tells pydantic how to read a field, without importing it for commands that need none."""

    def __init__(self, parse: Callable[[object], float]) -> None:
        self.parse = parse

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        # A flow's form, and the server's check of a run's parameters, must allow the text.
        typed = core_schema.union_schema([core_schema.str_schema(), handler(source)])
        return core_schema.no_info_before_validator_function(
            self.parse, handler(source), json_schema_input_schema=typed
        )


Duration = Annotated[float, _ParsedBy(parse_duration)]
Period = Annotated[float, _ParsedBy(parse_period)]
Rate = Annotated[float, _ParsedBy(parse_rate)]
Share = Annotated[float, _ParsedBy(parse_share)]
Size = Annotated[float, _ParsedBy(parse_size)]
Whole = Annotated[int, _ParsedBy(parse_whole)]


class _Section:
    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}

    def _require_at_least(self, **limits: float) -> None:
        for name, limit in limits.items():
            value = getattr(self, name)
            if value is not None and not value >= limit:
                raise ValueError(f"{name} must be at least {limit}, not {value}")


@dataclass(frozen=True, kw_only=True)
class Thresholds(_Section):
    """Where a finding starts. None leaves a value to the level above, then to the default."""

    gap_minimum: Duration | None = None
    gap_factor: float | None = None
    cadence_factor: float | None = None
    size_change: float | None = None
    stall_minimum: Duration | None = None
    stall_factor: float | None = None

    def __post_init__(self) -> None:
        self._require_at_least(gap_factor=1, cadence_factor=1, stall_factor=1, size_change=0)

    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Policy(_Section):
    """Retention rules. A checkpoint stays if any of them keeps it."""

    keep_last: Whole | None = None
    keep_every: Whole | None = None
    keep_within: Period | None = None
    keep_best: Whole | None = None
    metric: str | None = None
    mode: Mode | None = None
    min_keep: Whole = 2
    allow_same_disk: bool = False
    grace: Period | None = None  # for the archive only
    # For the disk only. They keep the newest saves for which there is room.
    max_size: Size | None = None
    min_free: Size | None = None

    def __post_init__(self) -> None:
        self._require_at_least(keep_last=0, keep_every=1, keep_best=1, min_keep=1, grace=0)
        self._require_at_least(max_size=0, min_free=0)
        if (self.keep_best is None) != (self.metric is None):
            raise ValueError("keep_best and metric go together: give both or neither")

    @property
    def has_rules(self) -> bool:
        rules = (self.keep_last, self.keep_every, self.keep_within, self.keep_best)
        return self.has_budget or any(rule is not None for rule in rules)

    @property
    def has_budget(self) -> bool:
        return self.max_size is not None or self.min_free is not None

    def changed(self, keys: Mapping[str, Any]) -> "Policy":
        """Each key that is given replaces only itself. A mode belongs to its metric."""
        given = {key: value for key, value in keys.items() if value is not None}
        if given.get("metric", self.metric) != self.metric:
            given.setdefault("mode", None)
        return replace(self, **given)

    def with_grace_of(self, other: "Policy | None") -> "Policy":
        """Other rules do not switch a grace off: only a grace of their own does."""
        return replace(self, grace=other.grace) if other and self.grace is None else self


@dataclass(frozen=True, kw_only=True)
class Slim(_Section):
    """Older archived saves lose their optimizer state."""

    keep_full: Whole

    def __post_init__(self) -> None:
        self._require_at_least(keep_full=1)


@dataclass(frozen=True, kw_only=True)
class Timers(_Section):
    """The `[timers]` table."""

    quiet: Duration = 3.0  # without a change, after which a job that ends has no save to come
    writer: Duration = 5.0  # for which files are watched before they are moved
    review: Duration = 5.0  # at least between two passes of a watcher
    retry: Duration = 2.0  # before a second try; it doubles with each failure
    longest_retry: Duration = 15.0  # while the store is down
    alarm: Duration = 30.0  # of failing uploads before `upload_failed`
    lease: Duration = LEASE  # for which a job that is not heard of keeps its run

    def __post_init__(self) -> None:
        self._require_at_least(**dict.fromkeys(vars(self), 0.001))


def _require_paths(logs: tuple[str, ...]) -> None:
    """One file for all runs would give them all the same values."""
    for each in logs:
        if not each.strip() or each.startswith("~") or "://" in each or "\0" in each:
            raise ValueError(
                f"metrics_from: {each!r} must be a path, such as metrics.csv in the run's folder"
            )


def refuse_misplaced_rules(prune: Policy | None, expire: Policy | None) -> None:
    if expire and expire.has_budget:
        raise ValueError("max_size and min_free belong under prune, not expire: they are a disk's")
    if prune and prune.grace is not None:
        raise ValueError("grace belongs under expire, not prune: what is pruned stays restorable")


@dataclass(frozen=True, kw_only=True)
class S3Options(_Section):
    """The `[s3]` table."""

    sse: Literal["AES256", "aws:kms", "aws:kms:dsse"] | None = None
    kms_key_id: str | None = None
    requester_pays: bool = False
    timeout: Duration = 30.0  # of silence, after which a request is tried again
    tags: dict[str, str] = field(default_factory=dict)  # for checkpoint data only

    def __post_init__(self) -> None:
        self._require_at_least(timeout=0.001)
        if self.kms_key_id and self.sse == "AES256":
            raise ValueError('kms_key_id needs sse = "aws:kms", not "AES256"')
        if not (self.kms_key_id or "key").isascii() or len((self.kms_key_id or "key").split()) != 1:
            raise ValueError("kms_key_id is not a key's id, alias or ARN")
        if len(self.tags) > 10 or any(not k or k[128:] or v[256:] for k, v in self.tags.items()):
            raise ValueError("S3 takes 10 tags, with names of 1 to 128 letters and values of 256")


@dataclass(frozen=True, kw_only=True)
class Source(_Section):
    """One `[sources.NAME]` table."""

    path: str
    name: str | None = None
    endpoint: str | None = None
    profile: str | None = None
    archive: bool = True  # False: it is cataloged and validated where it lies
    every: Duration | None = None
    cron: str | None = None
    timezone: str | None = None
    pool: str | None = None
    queue: str | None = None
    settle: Duration | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    compress: bool | None = None
    on_bad: OnBad | None = None
    on_archived: tuple[str, ...] | None = None
    metrics_from: tuple[str, ...] | None = None
    thresholds: Thresholds = Thresholds()
    severities: dict[str, Severity] = field(default_factory=dict)
    prune: Policy | None = None
    expire: Policy | None = None
    slim: Slim | None = None

    def __post_init__(self) -> None:
        self._require_at_least(every=1)
        refuse_misplaced_rules(self.prune, self.expire)
        _require_paths(self.metrics_from or ())
        if not self.path:
            raise ValueError("path is empty")
        if self.every is not None and self.cron is not None:
            raise ValueError("give every or cron, not both")
        if self.timezone is not None and self.cron is None:
            raise ValueError("timezone needs cron")


@dataclass(frozen=True, kw_only=True)
class Settings(_Section):
    archive: str = DEFAULT_ARCHIVE
    catalog: str | None = None
    webhook: str | None = field(default=None, repr=False)  # its URL is a secret
    host: str | None = None
    settle: Duration = 600.0
    fail_on: FailOn | None = None
    on_bad: OnBad = "fall-back"
    on_archived: tuple[str, ...] = ()
    metrics_from: tuple[str, ...] = ()
    jobs: int | None = None
    max_bandwidth: Rate | None = None
    storage_class: str | None = None
    compress: bool = False
    lock_timeout: Duration = 1800.0
    s3: S3Options = field(default_factory=S3Options)
    timers: Timers = Timers()
    trust_mount: bool = False
    allow_same_disk: bool = False
    patterns: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    expectations: tuple[str, ...] = ()
    data_docs: str | None = None
    verify_every: Duration = 86400.0
    verify_sample: Share | None = None
    monitor_every: Duration | None = None
    thresholds: Thresholds = Thresholds()
    severities: dict[str, Severity] = field(default_factory=dict)
    prune: Policy | None = None
    expire: Policy | None = None
    slim: Slim | None = None
    sources: dict[str, Source] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._require_at_least(jobs=1, verify_every=1, monitor_every=1)
        refuse_misplaced_rules(self.prune, self.expire)
        _require_paths(self.metrics_from)
        if not self.archive:
            raise ValueError("archive is empty; give a folder or a URI such as s3://bucket/prefix")

    @property
    def catalog_location(self) -> str:
        return self.catalog or f"{self.archive.rstrip('/')}/catalog"

    @property
    def commands(self) -> CommandLines:
        return CommandLines(self.archive, self.catalog_location)

    @property
    def host_name(self) -> str:
        return self.host or os.uname().nodename

    @property
    def reads_values(self) -> bool:
        return self.on_bad != "ignore"

    @property
    def policy_metrics(self) -> list[str]:
        return sorted({each.metric for each in (self.prune, self.expire) if each and each.metric})

    def severity(self, kind: str, default: Severity = "warning") -> Severity:
        return self.severities.get(kind) or SEVERITIES.get(kind, default)

    def for_source(self, source: Source) -> "Settings":
        """These settings with a source's own laid over them."""
        return replace(
            self,
            settle=self.settle if source.settle is None else source.settle,
            include=(*self.include, *source.include),
            exclude=(*self.exclude, *source.exclude),
            compress=self.compress if source.compress is None else source.compress,
            slim=source.slim or self.slim,
            on_bad=source.on_bad or self.on_bad,
            on_archived=self.on_archived if source.on_archived is None else source.on_archived,
            metrics_from=self.metrics_from if source.metrics_from is None else source.metrics_from,
            thresholds=replace(self.thresholds, **source.thresholds.given()),
            severities={**self.severities, **source.severities},
            prune=source.prune or self.prune,
            expire=source.expire.with_grace_of(self.expire) if source.expire else self.expire,
        )

    def overridden(self, values: Mapping[str, Any]) -> "Settings":
        """Flags and variables outrank the whole file, its per-source tables included."""
        per_source = {"settle", "on_bad", "on_archived", "metrics_from", "compress"}
        unset: dict[str, Any] = dict.fromkeys(per_source & values.keys())
        sources = {key: replace(source, **unset) for key, source in self.sources.items()}
        return replace(self, sources=sources, **values)


@dataclass(frozen=True, kw_only=True)
class SettingsOfFile(Settings):
    """Where they came from is no key of the file."""

    file: str

    @property
    def commands(self) -> CommandLines:
        return CommandLines(self.archive, self.catalog_location, self.file, self.s3 != S3Options())
