"""Uploads one host's shares, each straight to where the whole save will lie."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from msgspec import structs

from ckptflow.archive.manifest import Manifest, content_in, entry_of, file_record, variant_path
from ckptflow.archive.parts import Held, Host, Keeper, Part, Slot
from ckptflow.archive.records import EXPIRED, MANIFESTS
from ckptflow.archive.snapshots import archive_snapshot, is_archived, take_snapshot
from ckptflow.errors import CkptflowError, SourceChangedError, collecting
from ckptflow.formats.sharing import is_private
from ckptflow.hosts.assembling import assemble
from ckptflow.hosts.matching import Written, nearest, steady_offset, tolerance
from ckptflow.hosts.member import Member, folder_of_a_host, note_outage
from ckptflow.hosts.shares import Share, is_settling, obstacle, usual_interval
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, FileEntry
from ckptflow.model.nodes import WRITER
from ckptflow.model.versions import newest_arrival
from ckptflow.pipeline.catching import catching, say_lost, starved
from ckptflow.pipeline.failures import note_parts
from ckptflow.pipeline.pieces import able_to_lend, lenders_for, shelf_of
from ckptflow.pipeline.run_files import archive_run_files
from ckptflow.runs.loading import load
from ckptflow.runs.privacy import access_of_the_lost, keep_private, say_withheld
from ckptflow.runs.renames import finish_renames
from ckptflow.runs.resting import Lookout
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import FileSource
from ckptflow.sources.held import HeldFiles, is_copied, reserve_for
from ckptflow.sources.local import access_at
from ckptflow.transfer.hashing import content_of, holds_block, matches, spans
from ckptflow.transfer.objects import Packing, Upload
from ckptflow.transfer.upload import upload
from ckptflow.values.headers import Headers

_VERSIONS_COMPARED = 4
_STORE_CLOCK_STEP = 3.0  # seconds


@dataclass(slots=True)
class Sent:
    """Shares and saves are given by their units."""

    run: str
    stored: dict[str, int] = field(default_factory=dict)  # with their sizes
    completed: list[str] = field(default_factory=list)  # whose last part this was
    unsent: dict[str, str] = field(default_factory=dict)  # with the reason
    newest: str | None = None
    may_settle: bool = False  # the newest is not stored, but may be being written
    errors: list[CkptflowError] = field(default_factory=list)


def send_shares(member: Member, wanted: Callable[[bool], bool] = lambda is_newest: True) -> Sent:
    """The newest first, then those that the trainer will rotate away soonest."""
    result = Sent(member.run.name)
    with collecting(result.errors, member.run.name):
        sender = _Sender(member, result)
        with collecting(result.errors, member.run.name):
            sender.carry_out(wanted)
            if sender.lost and not result.errors:
                _send_the_next(member, sender.lost, result)
        note_parts(member.run, member.node, result.unsent, result.errors, sender.earlier_failure)
    if result.errors and not (result.unsent or result.stored):
        note_outage(member.run.workspace, result.run, member.node, member.folder, result.errors[0])
    return result


def _send_the_next(member: Member, lost: Share, result: Sent) -> None:
    """The hosts lose a save at the same moment, and so they catch the same one after it."""
    quiet = member.run.settings.timers.quiet
    lookout = Lookout(partial(_scan_again, member), lost.checkpoints, quiet, of_a_node=True)
    with catching(member.run, lookout, with_copy=True) as caught:
        if caught:
            result.unsent.clear()
            result.may_settle = False
            sender = _Sender(
                replace(member, folder=replace(member.folder, scan=caught.scan)), result
            )
            sender.carry_out(lambda is_newest: is_newest)
            if sender.lost:
                raise starved(result.run)


def _scan_again(member: Member) -> RunScan:
    return folder_of_a_host(member.run.settings, member.folder.scan.root).scan


class _Sender:
    def __init__(self, member: Member, result: Sent) -> None:
        self._member, self._result, self._parts = member, result, member.parts
        self._workspace, self._scan = member.run.workspace, member.folder.scan
        self._workspace.registry()  # it refuses a newer format
        # Slots first: one that is gone by the time of the load has left its manifests.
        self._slots = self._parts.slots()
        self._state = load(member.run)
        self.earlier_failure = self._state.failure
        self.lost: Share | None = None  # the newest, if it changed during its upload
        self._host, self._start = member.host(), self._parts.last_start()
        recent = [v.saved_at for v in self._state.history.versions[-8:] if v.saved_at]
        own = [share.saved_at for share in member.shares]
        self._interval = usual_interval(own) if len(own) > 2 else usual_interval(recent)

    def carry_out(self, wanted: Callable[[bool], bool]) -> None:
        shares, result = self._member.shares, self._result
        regular = [share for share in shares if not share.is_an_export] or shares
        newest = regular[-1] if regular else None
        result.newest = newest.unit if newest else None
        known = self._host
        keep_private(self._state, self._scan)
        self._note_shares()
        for share in sorted(shares, key=lambda each: each is not newest):
            with collecting(result.errors, result.run):
                before = known.shares.get(share.unit)
                if self._is_stored(share, before):
                    continue
                result.unsent[share.unit] = "it is not its turn yet"
                if wanted(share is newest):
                    self._try(share, before)
        if newest and newest.unit in result.unsent:
            result.may_settle = is_settling(newest, self._member.run.settings.settle)
        for slot in self._slots:
            self._assemble(slot)
        self._describe_folder()

    @cached_property
    def _is_replaced(self) -> bool:
        joined = self._parts.joined(self._start) if self._start else []
        return any(name.startswith(f"{self._member.node.number}-") for name in joined)

    @cached_property
    def _started_at(self) -> float:
        """By this host's clock, through the store's."""
        return self._workspace.now() - self._parts.start_age()

    def _last_start_of(self, share: Share) -> int:
        """A host may be in a start that it has not joined, if another asked a second time."""
        start, joined = self._start, self._host.start
        if start is None or start.number <= joined:
            return joined
        if joined and (without_it := [number for number in start.full if number > joined]):
            return without_it[0] - 1  # another host has had its number since
        changed_at = max(self._scan.source.changed_at(file.token) or 0 for file in share.files)
        # The store's clock tells only seconds. Within that, the hosts' own are taken to agree.
        agrees = abs(self._started_at - start.at) < _STORE_CLOCK_STEP
        is_older = changed_at < (start.at if agrees else self._started_at)
        return start.number - (is_older or self._is_replaced)

    def _note_shares(self) -> None:
        """Before any upload, so that nobody gives up a save that this host has yet to send."""
        shares, arrival = self._member.shares, newest_arrival(self._state.history.versions)
        fresh = [self._written(s) for s in shares if not self._held(s).versions]
        within = tolerance(self._interval, 0)
        offset = self._host.clock_offset + steady_offset(fresh, self._slots, within)

        def noted(host: Host) -> Host:
            held = {s.unit: host.shares.get(s.unit) or s.noted(host.start) for s in shares}
            for share in (s for s in shares if s.stamp != held[s.unit].stamp):
                held[share.unit] = structs.replace(held[share.unit], is_outdated=True)
            if (held, offset) == (host.shares, host.clock_offset):
                return host
            return Host(host.start, arrival, offset, held)

        self._host = self._member.update(noted, self._host)

    def _held(self, share: Share) -> Held:
        """Files that differ from those on record were written since the host last resumed."""
        held = self._host.shares.get(share.unit)
        return held if held and held.stamp == share.stamp else share.noted(self._host.start)

    def _written(self, share: Share) -> Written:
        held, nodes = self._held(share), 1 if share.is_an_export else self._member.node.total
        until = self._last_start_of(share) if held.until is None else held.until
        saved_at, size = share.saved_at + self._host.clock_offset, sum(f[2] for f in held.files)
        is_new = self._start and held.since < until == self._start.number
        since = until if is_new and share.saved_at > self._started_at else held.since
        return Written(share.unit, nodes, since, until, saved_at, size)

    def _remember(self, share: Share, slot: Slot | None, versions: Sequence[str]) -> None:
        held = structs.replace(
            self._held(share), slot=slot and slot.id, versions=tuple(versions), is_outdated=False
        )
        self._host = self._member.update(
            lambda host: structs.replace(host, shares=host.shares | {share.unit: held})
        )

    def _is_stored(self, share: Share, before: Held | None) -> bool:
        ledger, number = self._state.ledger, self._member.node.number
        if before and before.stamp == share.stamp and before.versions:
            if slot := next((each for each in self._slots if each.id == before.slot), None):
                is_closed = slot.is_given_up or slot.is_done
                return is_closed or self._parts.part(slot, number) is not None
            kinds = (MANIFESTS, EXPIRED)
            if all(any(ledger.has(kind, each) for kind in kinds) for each in before.versions):
                fuller = [
                    each for each in self._slots if before.slot and each.extends == before.slot
                ]
                return not self._is_awaited(share, fuller)
            return share.unit != self._result.newest  # else it was cleared as hopeless
        if self._is_awaited(share, self._slots):
            return False
        # The next attempt may write the same bytes on this host, and others elsewhere.
        has_resumed = self._host.start > 0 and (before is None or before.until is not None)
        versions = [self._archived_as(save, with_times=has_resumed) for save in share.checkpoints]
        if all(versions):
            self._remember(share, None, list(filter(None, versions)))
        return all(versions)

    def _is_awaited(self, share: Share, slots: Sequence[Slot]) -> bool:
        """Then it is sent although its bytes are archived: another host's are not."""
        if self._held(share).until is not None:
            return False
        written = self._written(share)
        within = tolerance(self._interval, written.size)
        slots = [slot for slot in slots if not slot.is_done]
        slot = nearest(written, slots, within, lambda slot: slot.opened_at)
        return slot is not None and self._parts.part(slot, self._member.node.number) is None

    def _archived_as(self, save: Checkpoint, *, with_times: bool) -> str | None:
        """After a touch or a restore, or with a side file added."""
        rows = [row for row in self._state.history.versions if row.name == save.name and row.stored]
        needed = [file for file in save.files if file.role != "other"] or save.files
        if with_times:
            times = {file.mtime_ns for file in needed}
            rows = [row for row in rows if any(f.mtime_ns in times for f in row.checkpoint.files)]
        for row in rows[: -_VERSIONS_COMPARED - 1 : -1]:
            if not isinstance(manifest := self._state.ledger.try_manifest(row.id), Manifest):
                continue
            views = (manifest.as_seen_by(node) for node in (None, self._member.node.number))
            stored = {file.path: each.content for view in views for file, each in view.files}
            if all(f.path in stored and stored[f.path].size == f.size for f in needed) and all(
                matches(self._scan.source, self._scan.locate(f.path), stored[f.path])
                for f in needed
            ):
                return row.id
        return None

    def _try(self, share: Share, before: Held | None) -> None:
        result, reason = self._result, obstacle(self._scan, share, self._member.run.settings.settle)
        if before and share.is_half_saved_over(before):
            reason = "it holds files of two saves"
        try:
            if reason is None:
                self._send(share, before)
        except SourceChangedError as error:
            say_lost(result.run, share.unit, share.checkpoints, error, _scan_again(self._member))
            self.lost = share if share.unit == result.newest else self.lost
            reason = "it changed during the upload"
        if reason is None:
            del result.unsent[share.unit]
        else:
            result.unsent[share.unit] = reason

    def _send(self, share: Share, before: Held | None) -> None:
        number, written = self._member.node.number, self._written(share)
        slot = self._slot_to_amend(share, before) or self._slot_for(share, written)
        versions = [slot.version_of(save.name) for save in share.checkpoints]
        parts, timeout = self._parts, self._member.run.settings.lock_timeout
        # A second process under this number would write over what may be a version by then.
        with parts.store.lock(parts.lock_name(slot.id, number), timeout):
            part = parts.part(slot, number)
            if part is None and (now := parts.slot(slot.id)) and not now.is_done:
                parts.announce(slot, number, (save.name for save in share.checkpoints))
                parts.write_part(slot, number, self._upload(share, slot, written))
                self._result.stored[share.unit] = written.size
                say_withheld(
                    self._result.run, self._scan, {save.name for save in share.checkpoints}
                )
            elif part is None or part.stamp != share.stamp:
                raise CkptflowError(
                    f"{self._result.run}: another process has sent {share.unit} as "
                    f"{self._member.node} meanwhile. Run again."
                )
        self._remember(share, slot, versions)
        if self._parts.slot(slot.id) is None:  # given up or finished meanwhile
            self._parts.withdraw(slot, [number])
        self._slots = [each for each in self._slots if each.id != slot.id]
        self._assemble(slot, anew=True)

    def _slot_to_amend(self, share: Share, before: Held | None) -> Slot | None:
        if not (before and before.slot and before.until is None and share.continues(before)):
            return None
        slot = self._parts.slot(before.slot)
        part = slot and self._parts.part(slot, self._member.node.number)
        if not (part and self._has_only_grown(share, part)):
            return None
        with self._workspace.lock(self._member.run.name):  # which whoever puts it together holds
            slot = self._parts.slot(before.slot)
            self._state.ledger.list_again(MANIFESTS)
            is_whole = any(self._state.ledger.has(MANIFESTS, each) for each in before.versions)
            if slot is None or slot.is_given_up or is_whole:
                return None
            self._parts.withdraw(slot, [self._member.node.number])
        return slot

    def _has_only_grown(self, share: Share, part: Part) -> bool:
        """Another attempt's file may be a little longer too."""
        now = {file.path: file for file in share.files}
        for _, sent in part.files:
            file, content = now.get(sent.path), content_in(sent)
            if file and file.role != "other" and file.token != entry_of(sent).token:
                read = partial(self._scan.source.read_range, self._scan.locate(file.path))
                blocks = spans(content.size, content.block_size)
                if not all(holds_block(read, content, block) for block in blocks):
                    return False
        return True

    def _slot_for(self, share: Share, written: Written) -> Slot:
        parts, within = self._parts, tolerance(self._interval, written.size)

        def is_free(slot: Slot) -> bool:
            part = parts.part(slot, self._member.node.number)
            if part is not None:
                return part.stamp == share.stamp
            # One that is being closed has lost its parts, but has its manifests by then.
            key = self._state.ledger.key(MANIFESTS, slot.version_of(share.checkpoints[0].name))
            return parts.store.head(key) is None

        def opened_at(slot: Slot) -> float:
            return self._workspace.now() + self._host.clock_offset - parts.age_of(slot)

        def find() -> Slot | None:
            self._slots = parts.slots()
            free = (slot for slot in self._slots if slot.unit == share.unit and is_free(slot))
            return nearest(written, free, within, opened_at)

        make = partial(self._open, share, written)
        return parts.agree("slot", find, make, self._member.run.settings.lock_timeout)

    def _open(self, share: Share, written: Written) -> Slot:
        run, workspace = self._member.run.name, self._workspace
        before = self._host.shares.get(share.unit)
        if run not in workspace.registry().runs:
            finish_renames(workspace, workspace.registry())
            workspace.update_registry(lambda old: replace(old, runs={run: (), **old.runs}))
        opened_at = workspace.now() + self._host.clock_offset
        slot = Slot(
            id=secrets.token_hex(8),
            run=run,
            stored_as=self._parts.home,
            unit=share.unit,
            step=share.step,
            nodes=written.nodes,
            arrival=self._arrival(share, written),
            since=written.since,
            until=written.until,
            saved_at=written.saved_at,
            opened_at=opened_at,
            lenders=tuple(lenders_for(share.checkpoints, self._state.history.versions))
            if self._member.run.settings.compress
            else (),
            extends=before.slot if before and share.only_adds_to(before) else None,
        )
        self._parts.write_slot(slot)
        return slot

    def _arrival(self, share: Share, written: Written) -> int:
        """A save that is sent late did not arrive after those that followed it."""
        history, start = load(self._member.run).history, self._start
        versions = history.versions
        known = [(v.arrival, v.step, v.saved_at or 0) for v in versions]
        known += [(slot.arrival, slot.step, slot.saved_at) for slot in self._slots]
        later = [
            arrival
            for arrival, step, saved_at in known
            if saved_at > written.saved_at and (step or 0) > (share.step or 0)
        ]
        if start and written.until < start.number:  # it came before each of the starts since
            launches = [s for s in history.starts if s.is_launch and s.writer == WRITER]
            later += [start.arrival, *(s.seen for s in launches[written.until - start.number :])]
        highest = max([start.arrival if start else 0, *(arrival for arrival, *_ in known)])
        return min(later, default=highest + 1)

    def _upload(self, share: Share, slot: Slot, written: Written) -> Part:
        scan, run, place = self._scan, self._member.run, self._member.place
        sent: list[tuple[str, FileEntry, Upload]] = []
        borrowed, lenders, shelf = [], [], None
        if run.settings.compress:
            ledger = run.open_ledger()
            lenders = able_to_lend(ledger, slot.lenders)
            shelf = shelf_of(ledger, lenders)
        with ExitStack() as stack:
            files = {scan.locate(file.path): file for file in share.files}
            source = scan.source
            if not is_copied(source, share.files):
                patient = self._workspace.must_give_way is None
                held = HeldFiles(files, reserve_for(scan.checkpoints), patient=patient)
                source = stack.enter_context(closing(held))
            access_of = access_at(source, scan.root, access_of_the_lost(self._state))
            headers = {save.name: Headers(source, scan.root, save) for save in share.checkpoints}
            for save, file in ((each, file) for each in share.checkpoints for file in each.files):
                path, digest = self._path_for(slot, save, file, source)
                key = slot.prefix_of(save.name) + (path or "")
                if path:
                    location = scan.locate(file.path)
                    job = Upload(source, location, file, key, access=access_of(location))
                    if shelf:
                        boundaries = partial(headers[save.name].boundaries, file)
                        packing = Packing(slot.prefixes_of(save.name)[1], boundaries, shelf)
                        job = replace(job, packing=packing)
                    sent.append((save.name, file._replace(path=path), job))
                else:
                    borrowed.append((file.path, digest))
            meter = stack.enter_context(self._workspace.meter(f"archive {run.name}", written.size))
            jobs = [job for *_, job in sent]
            [(_, objects)] = upload(self._parts.store, [jobs], self._workspace.transfer, meter)
        if isinstance(objects, CkptflowError):
            raise objects
        pairs = zip(sent, objects, strict=True)
        records = [(name, file_record(file, stored)) for (name, file, _), stored in pairs]
        _, _, since, until, saved_at, _ = written
        times = since, until, saved_at
        return Part(place.host, place.path, *times, share.stamp, records, borrowed, tuple(lenders))

    def _path_for(
        self, slot: Slot, save: Checkpoint, file: FileEntry, source: FileSource
    ) -> tuple[str | None, str]:
        """Where this host stores a file, and its digest. None if another stores the same bytes."""
        if slot.nodes == 1 or is_private(file.path):
            return file.path, ""
        parts, location = self._parts, self._scan.locate(file.path)
        try:
            mine = Keeper(self._member.node.number, content_of(source, location).digest)
        except FileNotFoundError:
            raise SourceChangedError(f"{location} vanished.") from None
        find, make = (
            partial(parts.keeper, slot, file.path),
            partial(parts.write_keeper, slot, file.path, mine),
        )
        keeper = parts.agree(
            parts.about_keeper(slot, file.path), find, make, self._member.run.settings.lock_timeout
        )
        if keeper.node == mine.node:
            return file.path, (keeper if keeper == mine else make()).digest
        if keeper.digest == mine.digest or not save.is_folder or save.name == FINAL_MODEL:
            return None, mine.digest
        return variant_path(save.name, file.path, mine.node), mine.digest

    def _assemble(self, slot: Slot, *, anew: bool = False) -> None:
        if assemble(self._member.run, slot, anew=anew):
            self._result.completed.append(slot.unit)

    def _describe_folder(self) -> None:
        member, state = self._member, self._state
        if member.node.number or not member.shares:
            return
        member.report(state, self._host)
        with suppress(SourceChangedError):
            snapshot = take_snapshot(self._scan, member.place)
            if not is_archived(state.ledger, snapshot):
                with self._workspace.lock(member.run.name):  # or its files might be tidied away
                    archive_snapshot(state.ledger, snapshot)
        archive_run_files(replace(state, run=replace(state.run, folder=member.folder)), anew=False)
