"""Makes a version of a save's parts, once all are in and their union passes the checks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest, as_written, content_in, entry_of, object_of
from ckptflow.archive.parts import Part, Parts, Seat, Slot
from ckptflow.archive.records import EXPIRED, MANIFESTS, FileRecord
from ckptflow.errors import StoreError, TransientStoreError
from ckptflow.formats.common.damage import holes
from ckptflow.formats.common.names import group_by, parse_name
from ckptflow.formats.sharing import kinds_of, needed_by_all, uncounted
from ckptflow.hosts.matching import of_another_try
from ckptflow.hosts.union import ROOT, Union
from ckptflow.lineage.comparison import compared
from ckptflow.log import log
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.nodes import WRITER
from ckptflow.model.values import Values
from ckptflow.model.versions import Place, Presence, Version
from ckptflow.pipeline.catalog import catalog_if_possible
from ckptflow.pipeline.pieces import able_to_lend
from ckptflow.runs.loading import load
from ckptflow.runs.state import Run, RunState
from ckptflow.scan.discovery import discover
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import RunScan, ScanOptions
from ckptflow.stores.locks import BusyError
from ckptflow.stores.parallel import in_parallel
from ckptflow.text import some
from ckptflow.transfer.confirm import absent_keys
from ckptflow.transfer.objects import in_store
from ckptflow.values.headers import Headers
from ckptflow.values.ranges import SourceError
from ckptflow.values.reading import values_of

# By path: the checkpoint's name, the file, and the node that stored it.
_Files = Mapping[str, tuple[str, FileRecord, int]]


class _NotWholeError(Exception):
    shape: str | None = None


def assemble(run: Run, slot: Slot, *, anew: bool = False, patience: float = 0) -> bool:
    """Whether this call made the version. Only `anew` are parts judged again that had a flaw."""
    parts = Parts(run.workspace.archive, run.name, run.home)
    if slot.is_done:  # a kill has left it
        parts.close(slot)
        return False
    if slot.is_given_up or ((slot.flaw or slot.unconfirmed) and not anew):
        return False
    if parts.awaited(slot):
        return False
    with ExitStack() as stack:
        try:
            stack.enter_context(parts.store.lock(parts.lock_name(slot.id), patience))
        except BusyError:
            return False  # another host is at it
        is_made = _assemble(run, parts, slot)
    if is_made:
        catalog_if_possible(run)
        for other in (each for each in parts.slots() if each.shape):
            assemble(run, other, anew=True)  # this one may show that it lacks nothing
    return is_made


def _assemble(run: Run, parts: Parts, slot: Slot) -> bool:
    found = in_parallel(lambda node: parts.part(slot, node), range(slot.nodes))
    stored = [part for part in found if part]
    if len(stored) < slot.nodes:
        return False
    lacking, strays = _compared_with_the_store(parts, slot, stored)
    if lacking:  # their hosts send them again
        parts.withdraw(slot, lacking)
        return False
    if unconfirmed := tuple(of_another_try(stored)):
        with run.workspace.lock(run.name):  # which whoever gives it up holds
            if now := parts.slot(slot.id):
                parts.update(now, unconfirmed=unconfirmed)
        return False
    state, flaw, shape, manifests = load(run), None, None, []
    try:
        manifests = _manifests(state, slot, stored)
    except _NotWholeError as error:
        flaw, shape = str(error), error.shape
    except SourceError as error:
        raise TransientStoreError(f"The parts of {slot.unit} could not be read: {error}") from None
    with run.workspace.lock(run.name) as lock:
        now = parts.slot(slot.id)
        again = in_parallel(lambda node: parts.part(slot, node), range(slot.nodes))
        is_as_judged = [each and each.stamp for each in again] == [each.stamp for each in stored]
        if now is None or now.is_given_up or not is_as_judged:
            return False
        state.ledger.list_again()
        lock.check()
        if flaw:
            parts.update(now, flaw=flaw, shape=shape, unconfirmed=())
            log.warning(f"{run.name}: all parts of {slot.unit} are in, but not whole: {flaw}")
            return False
        ledger = state.ledger
        if stale := [n for n, part in enumerate(stored) if not _may_borrow(ledger, part)]:
            parts.withdraw(slot, stale)
            return False
        is_new = [
            not any(ledger.has(k, m.version.id) for k in (MANIFESTS, EXPIRED)) for m in manifests
        ]
        in_parallel(ledger.commit, [m for m, new in zip(manifests, is_new, strict=True) if new])
        lock.check()
        parts.write_slot(replace(now, is_done=True, shape=None))
    with suppress(StoreError):  # what an earlier try has sent
        parts.store.delete(strays)
    if slot.nodes > 1 and not slot.until:
        parts.keep_seats(0, [Seat(n, slot.nodes, *part.disk) for n, part in enumerate(stored)])
    parts.close(slot)
    return True


def _may_borrow(ledger: Ledger, part: Part) -> bool:
    """An expiry spares a slot's lenders, unless it looked just before the slot was opened."""
    return len(able_to_lend(ledger, part.lenders)) == len(part.lenders)


def _compared_with_the_store(
    parts: Parts, slot: Slot, stored: Sequence[Part]
) -> tuple[list[int], list[str]]:
    """The nodes that lack objects, and the keys of files that no part names."""
    files = [(name, file) for part in stored for name, file in part.files]
    prefixes = {slot.prefixes_of(name)[bool(file.pieces)] for name, file in files}
    sizes = {k: n for each in in_parallel(parts.store.list, prefixes) for k, n in each.items()}

    def is_lacking(part: Part) -> bool:
        objects = in_store(object_of(slot.prefix_of(name), file) for name, file in part.files)
        return bool(absent_keys(parts.store, [o for o in objects if sizes.get(o.key) != o.size]))

    named = {object_of(slot.prefix_of(name), file).key for name, file in files}
    is_plain = named <= sizes.keys() and not any(file.pieces for _, file in files)
    strays = sorted(sizes.keys() - named) if is_plain else []
    return [node for node, part in enumerate(stored) if is_lacking(part)], strays


def _files_of(stored: Sequence[Part]) -> _Files:
    files: dict[str, tuple[str, FileRecord, int]] = {}
    for node, part in enumerate(stored):
        for name, file in part.files:
            if (first := files.setdefault(file.path, (name, file, node)))[2] != node:
                raise _NotWholeError(
                    f"nodes {first[2]} and {node} both wrote {file.path}. Ranks must be numbered "
                    "across all hosts"
                )
    for node, part in enumerate(stored):
        if any(stored[mate].stamp != part.stamp for mate in part.mates if mate < len(stored)):
            raise _NotWholeError(f"node {node} has seen other files in the folder that it shares")
        for path, digest in part.borrowed:
            if path not in files or content_in(files[path][1]).digest != digest:
                raise _NotWholeError(f"node {node} wrote another {path} than is stored")
    return files


def _manifests(state: RunState, slot: Slot, stored: Sequence[Part]) -> list[Manifest]:
    files, workspace = _files_of(stored), state.run.workspace
    visible = {
        path: (entry_of(file), object_of(slot.prefix_of(name), file))
        for path, (name, file, _) in files.items()
        if as_written(path) == path
    }
    # The hosts have left their secrets out, or were told to send them.
    options = ScanOptions(patterns=state.run.settings.patterns, secrets_wanted=("*",))
    scans = discover(ROOT, options, Union(workspace.archive, visible))
    scan = next((each for each in scans if each.root == ROOT), None)
    if scan is None or {file.path for s in scan.known for file in s.files} != visible.keys():
        raise _NotWholeError("together they are no checkpoint that ckptflow knows")
    borrowed = Counter(path for part in stored for path, _ in part.borrowed)
    sharing = {node for part in stored if len(part.mates) > 1 for node in part.mates}
    manifests, saves = [], _judged(state, slot, scan, stored)
    for save in (each for whole in saves for each in _as_the_hosts_named(whole, files)):
        own = sorted((f for f in files.values() if f[0] == save.name), key=lambda f: f[1].path)
        entries = {file.path: file for file in save.files}
        shared = needed_by_all(scan.source, ROOT, save) | borrowed.keys()
        shared |= {file.path for _, file, node in own if node in sharing}
        row = Version(
            slot.version_of(save.name),
            save._replace(files=tuple(entries.get(f.path) or entry_of(f) for _, f, _ in own)),
            "complete",
            (Presence(Place(stored[0].host, stored[0].path), True),),
            stored[0].saved_at,
            "mtime",
            arrival=slot.arrival,
            first_seen=workspace.now(),
            job=state.history.saves[-1].last.job if state.history.saves else 0,
            writer=WRITER,
            save_id=slot.version_of(save.name),
            values=_values(scan, save, stored),
        )
        manifests.append(
            Manifest(
                run=slot.home,
                version=row,
                objects=tuple(object_of(slot.prefix_of(save.name), file) for _, file, _ in own),
                archived_at=workspace.now(),
                nodes=slot.nodes if slot.nodes > 1 else 0,
                owners=tuple(
                    None if f.path in shared else node for _, f, node in own if slot.nodes > 1
                ),
            )
        )
    return manifests


def _as_the_hosts_named(save: Checkpoint, files: _Files) -> Iterator[Checkpoint]:
    """A host that has only a loose optimizer file has stored it as a checkpoint of its own."""
    for name, own in group_by(save.files, lambda file: files[file.path][0]).items():
        part = parse_name(name).as_save(name, save.format)._replace(rank=None, resumable=False)
        yield (save if name == save.name else part)._replace(files=tuple(own))


def _values(scan: RunScan, save: Checkpoint, stored: Sequence[Part]) -> Values | None:
    """From what each host has read during its upload."""
    senders = [part for part in stored if any(name == save.name for name, _ in part.files)]
    if not all(save.name in part.read for part in senders):
        return None
    headers, read = Headers(scan.source, ROOT, save), [part.read[save.name] for part in senders]
    named = ([(file, headers.named(file, each)) for file, each in one.tallies] for one in read)
    return values_of([one._replace(tallies=t) for one, t in zip(read, named, strict=True)])


def _judged(state: RunState, slot: Slot, scan: RunScan, stored: Sequence[Part]) -> list[Checkpoint]:
    saves = [inspect(scan, save) for save in scan.checkpoints]
    if problems := [message for save in saves for _, message in save.problems]:
        raise _NotWholeError(some(problems, 3))
    counts = Counter(save.family for save in saves if save.rank is not None)
    for family, count in counts.items():
        ranks = [save.rank or 0 for save in saves if save.family == family]
        if absent := holes(ranks, count, first=min(1, *ranks)):
            raise _NotWholeError(f"rank {some(absent)} of {family} is missing")
    saves = [s if s.rank is None else s._replace(world_size=counts[s.family]) for s in saves]
    try:
        return _like_the_others(state, slot, saves, stored)
    except _NotWholeError as error:
        # From the second such save in a row on, a change is meant.
        paths = (file.path for save in saves for file in save.files if file.role != "other")
        error.shape = short_hash(slot.nodes, sorted(kinds_of(paths).items()))
        last = max((v.arrival for v in state.history.versions if v.has_manifest), default=0)
        others = [s for s in Parts.of(state.ledger).slots() if s.until == slot.until]
        others = [each for each in others if each.arrival >= min(last + 1, slot.arrival)]
        if any(each.shape == error.shape and each.step != slot.step for each in others):
            return saves
        raise


def _like_the_others(
    state: RunState, slot: Slot, saves: list[Checkpoint], stored: Sequence[Part]
) -> list[Checkpoint]:
    """The last ranks leave no hole. The save before shows them, and so do the other hosts."""
    series = {save.family or save.series for save in saves}
    rows = [v for v in state.history.versions if v.stored]
    rows = [v for v in rows if (v.checkpoint.family or v.series) in series]
    last = max(rows, key=lambda v: (v.arrival, v.step or 0), default=None)
    usual = Counter[str]()
    if last and (state.ledger.manifest(last.id).nodes or 1) == slot.nodes:
        found = [(slot.version_of(save.name), save) for save in saves]
        if lost := {path for part in stored for path in part.left_out} - {
            f.path for s in saves for f in s.files
        }:
            raise _NotWholeError(f"{some(sorted(lost))} was not written again")
        saves = [save for _, save in compared(found, state.history.versions)]
        if problems := [message for save in saves for _, message in save.problems]:
            raise _NotWholeError(some(problems, 3))
        rows = [v for v in rows if (v.arrival, v.step) == (last.arrival, last.step)]
        usual = uncounted({f.path for v in rows for f in v.checkpoint.files if f.role != "other"})
    hosts = [uncounted(f.path for _, f in part.files if f.role != "other") for part in stored]
    if any(len(part.mates) > 1 for part in stored):
        hosts = [sum(hosts, Counter[str]())]
        if not usual and (ranks := max(hosts[0].values(), default=0)) % slot.nodes:
            raise _NotWholeError(f"it has {ranks} ranks for {slot.nodes} hosts")
    for kind, total in sum(hosts, Counter[str]()).items():
        counts = [host[kind] for host in hosts]
        if total < usual[kind]:
            raise _NotWholeError(f"it has {total} ranks, and the save before had {usual[kind]}")
        if total not in (1, usual[kind]) and min(counts) < max(counts):
            node = counts.index(min(counts))
            raise _NotWholeError(f"node {node} has {min(counts)} ranks, and another {max(counts)}")
    return saves
