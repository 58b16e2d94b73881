"""Made-up histories, written the way a pass writes them."""

from dataclasses import replace
from itertools import accumulate

from ckptflow.catalog.run_tables import RunTables
from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.model.findings import finding_on
from ckptflow.model.versions import Place, Presence, Version
from ckptflow.stores.locations import open_store
from tests.lineage.builders import history_of

START = 1_750_000_000.0  # 2025-06-15 15:06:40 UTC
HOUR = 3600.0


def saves(steps, intervals=600.0, *, series="ckpt", start=START, size=1000, save=None, **row):
    """A series, archived and on disk unless `row` says otherwise. `save` overrides its fields."""
    steps = list(steps)
    if not isinstance(intervals, list):
        intervals = [intervals] * (len(steps) - 1)
    versions = []
    for index, (step, time) in enumerate(
        zip(steps, accumulate(intervals, initial=start), strict=True)
    ):
        name = f"{series}-{step}"
        files = (FileEntry(f"{name}/model.pt", "weights", size),)
        record = Checkpoint(name, "torch", series, step, "step", files=files, resumable=True)
        fields = {
            "status": "complete",
            "saved_at": time,
            "time_source": "mtime",
            "on_disk": True,
            "archive_uri": f"s3://bucket/{name}",
        }
        record = record._replace(position=index, **save or {})  # as a list has it
        fields |= row
        presence = (Presence(Place("node", "/runs"), fields.pop("on_disk")),)
        versions.append(Version(f"{series}.{index}", record, presence=presence, **fields))
    return versions


def finding(version, kind, lost=None, **fields):
    return replace(finding_on(version, kind, f"{kind} here", "suite", lost), **fields)


def write_run(location, run, versions, findings=()):
    if versions and not any(version.is_latest for version in versions):
        versions[-1] = versions[-1]._replace(is_latest=True)
    history = history_of(versions, findings=list(findings))
    RunTables(open_store(str(location)), run).write(history)
    return str(location)


HOSTILE = (
    "<script>alert(1)</script>",
    '"><img src=//127.0.0.1:9/x onerror=alert(1)></svg></title>',
    "it's; DROP TABLE runs; --",
    "[red]x[/blue] \x1b[2J\x1b]0;title\x07\x9b31m",
    '=HYPERLINK("x")',
    r"$\nosuchcommand{$ {{ 7 * 7 }}",
    "two\nlines\rand 模型の訓練",
)


def write_hostile_runs(location):
    """Each name as a run, a series, a checkpoint, a metric, a finding's kind and its message."""
    for name in HOSTILE:
        versions = saves([1, 2, 3], series=name, save={"metrics": ((name, 1.0),)}, archive_uri=name)
        write_run(location, name, versions, [finding(versions[1], name, message=name)])
