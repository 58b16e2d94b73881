"""Stores the files of one host's share where the whole save will lie, and reads their values."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from ckptflow.archive.manifest import file_record, variant_path
from ckptflow.archive.parts import Keeper, Part, Slot
from ckptflow.archive.records import DAMAGED
from ckptflow.errors import CkptflowError, SourceChangedError
from ckptflow.formats.sharing import is_private
from ckptflow.hosts.member import Member
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, FileEntry
from ckptflow.model.versions import Version
from ckptflow.pipeline.batches import upload_of
from ckptflow.pipeline.pieces import able_to_lend, shelf_of
from ckptflow.runs.shares import Share
from ckptflow.runs.state import RunState
from ckptflow.sources.base import FileSource
from ckptflow.sources.held import HeldFiles, is_copied, reserve_for
from ckptflow.transfer.confirm import confirm
from ckptflow.transfer.hashing import content_of
from ckptflow.transfer.objects import StoredObject, Upload
from ckptflow.transfer.pacing import unreported
from ckptflow.transfer.upload import upload
from ckptflow.values.reading import Reading, begin_reading


def upload_share(state: RunState, share: Share, slot: Slot, node: int, *, resume: bool) -> Part:
    """Returns what its part says of the files."""
    member, scan, settings = Member(state.run), state.run.scan, state.run.settings
    sent, borrowed, readings = list[tuple[str, FileEntry, Upload]](), [], dict[str, Reading]()
    lenders = able_to_lend(state.run.open_ledger(), slot.lenders) if slot.lenders else []
    shelf = shelf_of(state.ledger, lenders) if settings.compress else None
    with ExitStack() as stack:
        source = scan.source
        if not is_copied(source, share.files):
            files = {scan.locate(file.path): file for file in share.files}
            patient = state.run.workspace.must_give_way is None
            source = stack.enter_context(
                closing(HeldFiles(files, reserve_for(scan.checkpoints), patient=patient))
            )
        for save in share.checkpoints:
            paths = {file: _path_for(member, slot, node, save, file, source) for file in save.files}
            borrowed += [(file.path, digest) for file, (path, digest) in paths.items() if not path]
            own = save._replace(files=tuple(file for file in save.files if paths[file][0]))
            reading = begin_reading(source, scan.root, own) if settings.reads_values else None
            readings |= {save.name: reading} if reading else {}
            prefix, pieces = slot.prefixes_of(save.name)
            of_file = upload_of(state, source, save, pieces, reading, shelf)
            for file, path in ((each, paths[each][0]) for each in own.files):
                job = replace(of_file(file, prefix + path), resume=resume)
                sent.append((save.name, file._replace(path=path), job))
        objects = _stored(state, [job for *_, job in sent])
        read = {name: reading.partial_result() for name, reading in readings.items()}
    records = [
        (n, file_record(file, each)) for (n, file, _), each in zip(sent, objects, strict=True)
    ]
    return Part(*member.place, 0, "", records, borrowed, tuple(lenders), read=read)


def _stored(state: RunState, jobs: list[Upload]) -> list[StoredObject]:
    workspace, size = state.run.workspace, sum(job.seen.size or 0 for job in jobs)
    with workspace.meter(f"archive {state.run.name}", size) as meter:
        [(_, objects)] = upload(workspace.archive, [jobs], workspace.transfer, meter)
    if isinstance(objects, CkptflowError):
        raise objects
    return objects


def _path_for(
    member: Member, slot: Slot, node: int, save: Checkpoint, file: FileEntry, source: FileSource
) -> tuple[str, str]:
    """Where this host stores a file, and its digest. No path if another stores the same bytes."""
    if slot.nodes == 1 or is_private(file.path):
        return file.path, ""
    parts, location = member.parts, member.run.scan.locate(file.path)
    try:
        mine = Keeper(node, content_of(source, location).digest)
    except FileNotFoundError:
        raise SourceChangedError(f"{location} vanished.") from None
    find, make = (
        partial(parts.keeper, slot, file.path),
        partial(parts.write_keeper, slot, file.path, mine),
    )
    about, timeout = parts.about_keeper(slot, file.path), member.run.settings.lock_timeout
    keeper = parts.agree(about, find, make, timeout)
    if keeper.node == mine.node:
        return file.path, (keeper if keeper == mine else make()).digest
    if keeper.digest == mine.digest or save.name == FINAL_MODEL:
        return "", mine.digest
    return variant_path(save, file.path, mine.node), mine.digest


def repair(state: RunState, row: Version) -> bool:
    """Sends those of its damaged objects that this host has. Returns whether none is left."""
    ledger, run = state.ledger, state.run
    assert run.node
    whole, files = ledger.manifest(row.id, fresh=True), {f.path: f for f in row.checkpoint.files}
    check = partial(
        confirm, ledger.store, options=run.workspace.transfer, progress=unreported, level="deep"
    )
    of_file = upload_of(state, run.scan.source, row.checkpoint, "", None, None)
    own = whole.as_held_by(run.node.number, files).files
    jobs = [
        replace(of_file(files[f.path], each.key), expect=each) for f, each in own if check([each])
    ]
    if is_repaired := bool(jobs and _stored(state, jobs) and not check(whole.objects)):
        ledger.log(run.workspace.event("repaired", row))
        ledger.remove(DAMAGED, [row.id])
    return is_repaired
