"""The findings that come from file checks and from comparing passes, and their life cycle."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ckptflow.formats.rules import is_last_name
from ckptflow.lineage.grouping import expected_ranks
from ckptflow.lineage.latest import rollback_for
from ckptflow.lineage.times import last_activity
from ckptflow.lineage.tree import Tree
from ckptflow.model.checkpoints import Problem
from ckptflow.model.findings import OF_HEALTH, SEVERITIES, Finding, Origin, about_run, finding_on
from ckptflow.model.history import ArchiveView, DiskView, History
from ckptflow.model.versions import Version, by_family, known_saves
from ckptflow.rules.unsafe import is_back
from ckptflow.settings import Settings
from ckptflow.text import some


def reconcile(
    history: History,
    raised: Iterable[Finding],
    rejudged: Callable[[Finding], bool],
    settings: Settings,
    now: float,
) -> History:
    """The history with `raised` among its findings; `rejudged` ones not raised are resolved."""
    known = {finding.key: finding for finding in history.findings}
    current = {finding.key: finding for finding in _once_per_run(list(raised), history)}
    for key, finding in known.items():
        if key not in current and finding.resolved_at is None and rejudged(finding):
            known[key] = replace(finding, resolved_at=now)
    for key, finding in current.items():
        before = known.get(key)
        known[key] = replace(
            finding,
            severity=settings.severity(finding.kind, finding.severity),
            first_seen=before.first_seen if before else now,
            occurred_at=finding.occurred_at or (before.occurred_at if before else None),
        )
    return replace(history, findings=tuple(known.values()))


def judged_again(
    history: History, disk: DiskView | None, stall: Finding | None, now: float
) -> Callable[[Finding], bool]:
    """Tells which findings a merge would have raised again, if they still held."""
    awaited = {finding.version for finding in history.findings if finding.origin == "history"}
    safe = {v.id for v in history.versions if v.id in awaited and (v.on_disk or v.stored)}

    sick = {(v.id, v.diagnosis.kind) for v in history.versions if v.diagnosis.finding}
    broken_elsewhere = {v.id for v in history.versions if v.status == "broken" and v.on_disk}
    broken_elsewhere -= disk.here if disk else set()

    def applies(finding: Finding) -> bool:
        if finding.kind in OF_HEALTH:
            return (finding.version, finding.kind) not in sick  # at once, as after `accept`
        if finding.kind == "stalled":
            overdue = stall is not None and stall.key == finding.key
            ended = (history.finished_at or 0) >= (finding.occurred_at or now)
            if disk is None:
                times = (version.trusted_time or 0 for version in history.versions if version.sound)
                return ended or max(times, default=0) > (finding.occurred_at or now)
            return ended or (disk.only is None and not overdue)
        if finding.kind == "source_absent" and disk is None:
            return is_back(history, finding)
        if finding.origin == "disk":
            is_in_sight = finding.version not in broken_elsewhere
            return disk is not None and disk.only in (None, finding.name) and is_in_sight
        if finding.kind == "deleted_unarchived":
            return finding.version in safe
        of_any_merge = ("two_writers", "rolled_back", "resume_ignored", "saves_missed")
        return finding.origin == "archive" or finding.kind in (*of_any_merge, "upload_failed")

    return applies


def _once_per_run(raised: list[Finding], history: History) -> list[Finding]:
    """Of the same finding on several ranks keep one: that already on record, else the first."""
    if not raised:
        return []
    ranked = {v.id: v for v in history.versions if v.rank is not None}
    on_record = {finding.key for finding in history.findings}
    groups: dict[object, list[Finding]] = {}
    for finding in raised:
        key: object = finding.key
        if row := ranked.get(finding.version or ""):
            key = (row.checkpoint.family, finding.kind, finding.step, row.attempt)
        groups.setdefault(key, []).append(finding)
    kept = []
    for group in groups.values():
        first = next((finding for finding in group if finding.key in on_record), group[0])
        # File checks name other files on each rank, and a user may have one kind on two columns.
        if first.origin in ("disk", "archive") or first.kind not in SEVERITIES:
            messages = dict.fromkeys(finding.message for finding in group)
            first = replace(first, message="; ".join(messages))
        kept.append(first)
    return kept


def _from_problems(row: Version, problems: Iterable[Problem], origin: Origin) -> list[Finding]:
    return [finding_on(row, kind, message, origin) for kind, message in problems]


def archive_findings(history: History, archive: ArchiveView) -> Iterator[Finding]:
    unknown = dict(archive.damage)
    for row in history.versions:
        if row.damaged:
            yield from _from_problems(row, unknown.pop(row.id), "archive")
        elif row.archived_at is not None and not row.has_manifest:
            message = f"the manifest of {row.name} (version {row.id}) is gone from the archive"
            yield finding_on(row, "missing_file", message, "archive")
    for version_id, problems in unknown.items():
        for kind, message in problems:
            yield replace(about_run(None, kind, message, "archive"), version=version_id)


def disk_findings(history: History, disk: DiskView, now: float, settle: float) -> Iterator[Finding]:
    for path, kind, message in disk.problems:
        yield about_run(path, kind, message, "disk")
    flawed = {
        version_id: save for version_id, save in disk.checkpoints if save.problems or save.notes
    }
    for row in history.versions if flawed else ():
        if (save := flawed.get(row.id)) and row.id not in disk.aside:
            if row.status == "broken":
                yield from _from_problems(row, save.problems, "disk")
            # A whole save is not opened again, so these are raised once and stay.
            notes = [note for note in save.notes if note.kind != "nonfinite_metric"]
            yield from _from_problems(row, notes if row.sound else (), "history")
    if disk.only is None:
        yield from _dangling_pointers(history, disk)
        yield from _lagging_ranks(history, now, settle)


def _dangling_pointers(history: History, disk: DiskView) -> Iterator[Finding]:
    if history.versions and all(row.checkpoint.listed for row in history.versions):
        return  # a history without its data is normal
    present = {row.name for row in history.versions if row.on_disk}
    for path, target in disk.pointers:
        if target not in present:
            message = f"{path} points to {target}, which is not on disk"
            yield about_run(path, "dangling_pointer", message, "disk")


def _lagging_ranks(history: History, now: float, settle: float) -> Iterator[Finding]:
    has_data = any(row.on_disk for row in history.versions)
    for family in by_family(history.versions).values():
        saves = [row for row in family if row.sound and (row.on_disk or not has_data)]
        newest = {row.rank: row for row in saves}
        if not newest:
            continue
        leader = max(newest.values(), key=lambda row: (row.attempt, row.step or 0))
        behind = [
            rank
            for rank in expected_ranks(family)[:100_000]
            if rank not in newest or newest[rank].step != leader.step
        ]
        if not behind:
            continue
        steps = {newest[rank].step for rank in behind if rank in newest}
        led = [row for row in saves if row.rank == leader.rank]
        shared = max((i for i, row in enumerate(led) if row.step in steps), default=-1)
        missed = led[min(shared + 1, len(led) - 1) if steps else -1]
        if abs(now - (last_activity(missed.checkpoint) or missed.saved_at or 0)) >= settle:
            message = f"rank {some(behind)} did not save step {missed.step}; rank {leader.rank} did"
            # Its name stays the same while the lag lasts, however far the others get.
            last = newest.get(behind[0])
            yield (
                finding_on(last, "rank_lag", message, "disk")
                if last
                else about_run(f"rank {behind[0]}", "rank_lag", message, "disk")
            )


def _is_meant_to_be_overwritten(row: Version) -> bool:
    """Names such as last.ckpt or model.pt, which hold no number."""
    return "{" not in row.series or is_last_name(row.name)


def history_findings(known: History, history: History, disk: DiskView) -> Iterator[Finding]:
    """What changed since the last pass."""
    if not known.versions:
        return
    before = {row.id: row for row in known.versions}
    given_up = {row.id for row in history.versions if row.diagnosis.given_up or row.is_copy}
    earlier = {row.name: row for row in known.versions if row.sound}
    earlier = {name: row for name, row in earlier.items() if row.id not in given_up}
    names_here = {save.name for _, save in disk.checkpoints}
    reported = {f.name for f in known.findings if f.kind == "overwritten" and not f.acknowledged_at}
    for row in known_saves(history.versions):
        was = before.get(row.id)
        old = earlier.get(row.name)
        is_new = row.sound and not (was and was.sound)
        if is_new and old and row.name not in reported and _replaces(row, old):
            reported.add(row.name)
            kept = "is still in the archive" if old.stored else "was never archived"
            message = f"{row.name} was saved again; the earlier version {kept}"
            yield finding_on(row, "overwritten", message, "history")
        vanished = was and was.on_disk and not row.on_disk and was.place == disk.place
        is_gone = vanished and not (row.name in names_here and _is_meant_to_be_overwritten(row))
        if is_gone and row.sound and row.archived_at is None and row.id not in given_up:
            message = f"{row.name} left the disk before it was archived"
            yield finding_on(row, "deleted_unarchived", message, "history")


def _replaces(row: Version, old: Version) -> bool:
    is_other_save = row.save_key != old.save_key and row.job == old.job
    return is_other_save and not _is_meant_to_be_overwritten(row)


def findings_on_starts(history: History) -> Iterator[Finding]:
    is_needed = history.ignored or any(start.is_stranger for start in history.starts)
    saves = reversed(history.saves if is_needed else [])
    firsts = {save.last.start: save.last for save in saves if save.last.sound}
    raised = {f.version for f in history.findings if f.kind == "run_replaced"}
    done = {row.start for row in history.versions if row.id in raised}
    for start in history.starts:
        if (first := firsts.get(start.id)) and start.is_stranger and start.id not in done:
            message = (
                f"{first.place.path} on {first.place.host} shares no save with this run and was "
                "not prepared by `resume`, so it counts as another job. The last and the best "
                "save of each job stay in the archive"
            )
            yield finding_on(first, "run_replaced", message, "history")
    if history.rivals:
        places = " and ".join(f"{each.place.path} on {each.place.host}" for each in history.rivals)
        message = (
            f"{places} save into this run at the same time. Nothing of it expires, and each "
            "folder resumes from its own saves"
        )
        yield about_run(None, "two_writers", message, "history")
    if not (history.ignored or any(start.goes_back for start in history.starts)):
        return
    tree = Tree(history)
    tip = tree.tip(history.starts)
    for start_id, parent in history.ignored.items():
        if tip is None or tree.starts[start_id].order > tip.order:
            first = firsts[start_id]
            yield finding_on(first, "resume_ignored", says_it_ignored(first, parent), "history")
    # One that holds only for a folder which the run does not save into is that folder's affair.
    rollback = rollback_for(history, tip, tip.writer if tip else None) or rollback_for(
        history, tip, None
    )
    target = history.version(rollback.parent.version) if rollback and rollback.parent else None
    newest = next((save for save in tree.branch(tip) if save.to_resume(_is_somewhere)), None)
    if rollback and target and history.save_of(target) is not newest:
        yield rollback_finding(target, rollback.place.path if rollback.writer else "any folder")


def _is_somewhere(row: Version) -> bool:
    return row.on_disk or row.restorable


def says_it_ignored(first: Version, parent: Version) -> str:
    return (
        f"the job had {parent.name} to go on from, but then saved {first.name}, so it has not "
        "loaded that save"
    )


def rollback_finding(target: Version, where: str) -> Finding:
    message = (
        f"the run is rolled back to {target.name}: {where} resumes from it until a job that was "
        "started since has saved"
    )
    return finding_on(target, "rolled_back", message, "history")
