"""One run on its way through a command: its history as merged from catalog, archive and disk."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.snapshots import StateFiles, is_archived, read_state_files
from ckptflow.catalog.run_files import PassNote, RunFiles, Totals
from ckptflow.errors import CkptflowError, SourceChangedError
from ckptflow.history.findings import (
    about_run,
    archive_findings,
    disk_findings,
    history_findings,
    reconcile,
)
from ckptflow.history.merge import merge
from ckptflow.history.stall import next_deadline
from ckptflow.lifecycle.fingerprints import rules_digest, scan_digest
from ckptflow.lifecycle.identify import sight
from ckptflow.lifecycle.sources import Found, rescan
from ckptflow.lifecycle.workspace import Workspace, scan_options
from ckptflow.model.history import ArchiveFacts, Finding, History, Place, Sighting, by_series
from ckptflow.model.saves import RunScan
from ckptflow.stores.base import Lock


class RunWork:
    """Without `found`, the run is handled from the archive and the catalog alone."""

    def __init__(self, workspace: Workspace, name: str, found: Found | None = None) -> None:
        self.workspace, self.name, self.found = workspace, name, found
        self.settings = found.settings if found else workspace.settings
        self.files = RunFiles(workspace.catalog, name)
        # What is on disk is judged as of then: a long upload must not make a run look stalled.
        self.scanned_at = workspace.now()
        self.wanted_name: str | None = None
        self.deep = False
        self.watches = False  # only passes that keep their findings raise `stalled`
        self.skipped = False  # nothing changed since the last pass, so nothing was loaded
        self.errors: list[CkptflowError] = []
        self.note = PassNote()
        self.history = History()
        self.facts = ArchiveFacts()
        self.sighting: Sighting | None = None
        self.state: StateFiles | None = None
        self.work_is_left = False
        self.is_loaded = False
        self.verdicts: dict[str, tuple[str, list[Finding]]] = {}  # series -> digest, findings
        self.uploaded: list[str] = []  # names
        self.uploaded_bytes = 0
        self.pruned: list[str] = []
        self.expired: list[str] = []
        self._series_digests: dict[str, str] | None = None
        self._due_at: float | None = None
        self._ledger: Ledger | None = None

    @property
    def ledger(self) -> Ledger:
        if self._ledger is None:
            self._ledger = Ledger(self.workspace.archive, self.name)
        return self._ledger

    @property
    def scan(self) -> RunScan:
        assert self.found is not None
        return self.found.scan

    @property
    def here(self) -> set[str]:
        """The versions whose files the scan found. `on_disk` covers other folders too."""
        return self.sighting.here if self.sighting else set()

    @property
    def findings(self) -> list[Finding]:
        """The open ones."""
        findings = self.history.open_findings if self.is_loaded else self.note.findings
        only = self.found and self.scan.only
        return [finding for finding in findings if finding.name == only] if only else findings

    @property
    def totals(self) -> Totals:
        return Totals.of(self.history) if self.is_loaded else self.note.totals

    def keep_error(self, error: CkptflowError) -> None:
        """A store that is down fails every object alike, which is one error."""
        if str(error) not in map(str, self.errors):
            self.errors.append(error)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Keep an error with this run, so that it does not stop the others."""
        try:
            yield
        except CkptflowError as error:
            self.keep_error(error)
        except OSError as error:
            where = error.filename or self.name
            self.errors.append(CkptflowError(f"{where}: {error.strerror or error}"))

    def is_unchanged(self) -> bool:
        """Whether disk, archive and settings are as at the last pass, and no stall is due."""
        self.note = self.files.read_note()
        overdue = self.note.due_at is not None and self.scanned_at >= self.note.due_at
        return self.note.inputs is not None and not overdue and self.note.inputs == self._inputs()

    def load(self) -> None:
        self.note = self.files.read_note()
        if self.watches and self.note.scanned_at > self.scanned_at:
            self.scan_again()  # another pass has cataloged a newer view of the disk
        known = self.files.read(self.note)
        self.facts = self.ledger.facts(known)
        self.sighting, self.work_is_left = None, False
        if self.found:
            self._look_at_disk(known)
        self._merge(known, self.sighting)
        self.is_loaded, self.skipped = True, False
        self.apply_verdicts()

    def _look_at_disk(self, known: History) -> None:
        host = self.workspace.host
        try:
            self.state = read_state_files(self.scan, Place(host, str(self.scan.origin)))
        except SourceChangedError:
            self.state, self.work_is_left = None, True
        self.sighting = sight(
            self.scan,
            host,
            [*known.versions, *self.facts.news],
            self.ledger,
            deep=self.deep,
        )

    def absorb_archive(self) -> None:
        """Take in what this command has just written to the archive."""
        self.facts = self.ledger.facts(self.history)
        self._merge(self.history, self.sighting)

    def _merge(self, known: History, sighting: Sighting | None) -> None:
        now, settle = self.scanned_at, self.settings.settle
        self.history = history = merge(known, self.facts, sighting, now, settle)
        self._series_digests = None
        raised = list(archive_findings(history, self.facts))
        if sighting:
            raised += disk_findings(history, sighting, now, settle)
            raised += history_findings(known, history, sighting)
        if self.wanted_name:
            message = f"another folder is the run {self.wanted_name}, so this one is {self.name}"
            raised.append(about_run(None, "name_taken", message, "history"))
        may_stall = self.watches or any(f.kind == "stalled" for f in known.open_findings)
        stall = self._stall(now) if may_stall and sighting and sighting.only is None else None
        raised += [stall] if stall and self.watches else []
        awaited = {finding.version for finding in known.findings if finding.origin == "history"}
        safe = {v.id for v in history.versions if (v.on_disk or v.archive_uri) and v.id in awaited}

        def is_rejudged(finding: Finding) -> bool:
            if finding.kind == "stalled":
                overdue = stall is not None and stall.key == finding.key
                ended = (history.finished_at or 0) >= (finding.occurred_at or now)
                return ended or (sighting is not None and sighting.only is None and not overdue)
            if finding.origin == "disk":
                return sighting is not None and sighting.only in (None, finding.name)
            if finding.kind == "deleted_unarchived":
                return finding.version in safe
            return finding.origin == "archive"

        self.record(raised, is_rejudged)

    def _stall(self, now: float) -> Finding | None:
        scheduled = self.found is not None and self.found.scheduled
        deadline = next_deadline(self.history, self.settings.thresholds, scheduled)
        self._due_at = deadline.at if deadline and now < deadline.at else None
        return deadline.finding() if deadline and now >= deadline.at else None

    def record(self, raised: Iterable[Finding], rejudged: Callable[[Finding], bool]) -> None:
        now = self.workspace.now()
        self.history.findings = reconcile(self.history, raised, rejudged, self.settings, now)

    def series_digests(self) -> dict[str, str]:
        """What each series looks like to the expectations."""
        if self._series_digests is not None:
            return self._series_digests
        rules = rules_digest(self.settings)
        self._series_digests = {
            name: short_hash(rules, "".join([f"{v.id}{v.status}{v.time_source}" for v in rows]))
            for name, series in by_series(self.history.versions).items()
            if (rows := [row for row in series if row.status != "writing"])
        }
        return self._series_digests

    def unvalidated_series(self) -> dict[str, str]:
        done = self.note.validated | {name: digest for name, (digest, _) in self.verdicts.items()}
        current = self.series_digests()
        changed = {name for name, digest in current.items() if done.get(name) != digest}
        # Ranks share their findings, so they are judged together.
        ranked = {v.save.series for v in self.history.versions if v.save.rank is not None}
        changed |= ranked & current.keys() if changed & ranked else set()
        return {name: current[name] for name in changed}

    def apply_verdicts(self) -> None:
        """Record what the suite found. It resolves findings only of series that have not moved."""
        if not self.verdicts:
            return
        current = self.series_digests()
        intact = {
            name for name, (digest, _) in self.verdicts.items() if current.get(name) == digest
        }
        raised = [finding for _, findings in self.verdicts.values() for finding in findings]
        if len(intact) < len(self.verdicts):
            present = {row.id for row in self.history.versions} | {None}
            raised = [finding for finding in raised if finding.version in present]
        self.record(raised, lambda f: f.origin == "suite" and f.series in intact | {None})

    def _inputs(self) -> str | None:
        if self.found is None or self.scan.only:
            return None
        workspace = self.workspace
        return short_hash(
            scan_digest(self.scan),
            self.ledger.digest,
            rules_digest(self.settings),
            self.found.scheduled,
            workspace.host,
            workspace.archive.uri(),
        )

    @contextmanager
    def locked(self, timeout: float | None = None, *, fresh: bool = False) -> Iterator[Lock]:
        """Hold the run's lock, with a history that is current. `fresh` scans the disk again."""
        with self.workspace.lock(self.name, timeout) as lock:
            seen, self._ledger = self._ledger, None
            others_wrote = seen is None or seen.digest != self.ledger.digest
            if fresh or others_wrote or not self.is_loaded or self.files.read_note() != self.note:
                self.scan_again()
                self.load()
            elif seen is not None:
                self._ledger = seen  # it holds the manifests that were read
            yield lock

    def scan_again(self) -> None:
        if self.found:
            self.scanned_at = self.workspace.now()
            scan = rescan(self.found, scan_options(self.settings))
            if scan is None:
                raise SourceChangedError(
                    f"{self.scan.origin} became empty or absent during the pass."
                )
            self.found = replace(self.found, scan=scan)

    def write_catalog(self, lock: Lock, retained: str | None = None) -> None:
        history = self.history
        validated = self.note.validated | {n: digest for n, (digest, _) in self.verdicts.items()}
        pending = (
            self.work_is_left
            or not self.watches
            or self.errors
            or self.ledger.names("intents")
            or any(v.status == "writing" for v in history.versions)
            or any(
                v.on_disk and v.status == "complete" and not v.restorable for v in history.versions
            )
            or (self.state and not is_archived(self.ledger, self.state))
            or self.unvalidated_series()
            or _ranks_differ(history)
        )
        note = PassNote(
            inputs=None if pending else self._inputs(),
            due_at=self._due_at,
            retained=retained,
            validated=validated,
            totals=Totals.of(history),
            findings=history.open_findings,
            pointers=history.pointers,
            linked=history.linked,
            first_seen=history.first_seen,
            scanned_at=self.scanned_at,
            revision=self.note.revision + 1,
        )
        lock.check()
        self.files.write(history)
        self.files.write_note(note)
        self.note = note


def _ranks_differ(history: History) -> bool:
    """A lag becomes a finding by time alone, so such a run is not skipped."""
    newest = {v.save.series: v for v in history.versions if v.save.rank is not None and v.on_disk}
    return len({(v.save.family, v.save.step) for v in newest.values()}) > len(
        {v.save.family for v in newest.values()}
    )
