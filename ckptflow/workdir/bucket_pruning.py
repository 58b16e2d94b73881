"""Deletes a checkpoint in a bucket, where nothing can be renamed: compare, note, delete.

The note makes the save count as gone at once, and lets anyone finish a prune that was killed.
"""

import json
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import MANIFESTS, PINS
from ckptflow.archive.snapshots import Snapshot
from ckptflow.errors import SourceChangedError
from ckptflow.formats.common.hints import is_marker
from ckptflow.formats.rules import move_order
from ckptflow.log import log
from ckptflow.model.checkpoints import FINAL_MODEL, OWN_PREFIX, SAVES_MARKER, Checkpoint
from ckptflow.scan.resemblance import needs_company
from ckptflow.settings import Settings
from ckptflow.sources.bucket import NOTE_PREFIX, BucketSource, Doomed, Leftover
from ckptflow.sources.locations import open_bucket
from ckptflow.sources.objects import ReplacedError
from ckptflow.sources.uris import bucket_and_key, lies_in
from ckptflow.stores.base import Store
from ckptflow.stores.buckets.base import Object
from ckptflow.stores.parallel import in_parallel
from ckptflow.transfer.confirm import confirm
from ckptflow.transfer.hashing import matches
from ckptflow.transfer.objects import TransferOptions
from ckptflow.workdir.pruning import say_kept, secret_names


def reason_to_keep(
    source: BucketSource, root: str, save: Checkpoint, secrets: Collection[str]
) -> str | None:
    others = _unlisted(_objects_of(source, root, save), [*(f.path for f in save.files), *secrets])
    return f"{others[0]} is not archived" if others else None


@contextmanager
def deleting(
    root: str,
    settings: Settings,
    save: Checkpoint,
    manifest: Manifest,
    ledger: Ledger,
    secrets: Collection[str],
) -> Iterator[None]:
    """Compare the save. It is deleted if the body ends well and nothing has changed meanwhile."""
    source = open_bucket(_around(root, save), settings)
    present = _objects_of(source, root, save)
    going = {path: each for path, each in present.items() if path not in secrets}
    _require_archived(source, root, going, manifest)
    yield
    _require_as_before(root, settings, save, present)
    prefix, version = _prefix_of(root), manifest.version.id
    if needs_company(save):
        source.objects.put(prefix + posixpath.join(posixpath.dirname(save.name), SAVES_MARKER), b"")
    for path in sorted(present.keys() - going.keys()) if save.name != FINAL_MODEL else ():
        seen, name = present[path], next(secret_names(f"{version}-{path}"))
        source.objects.put(prefix + name, source.objects.get(seen))
        source.objects.delete(seen)
        say_kept(path, f"{root}/{name}")
    order = _deletion_order(going, save)
    doomed = Doomed(ledger.store.uri(), ledger.home, version, {p: present[p].token for p in order})
    note = f"{prefix}{NOTE_PREFIX}{version}-{short_hash(doomed, size=4)}"
    source.objects.put(note, json.dumps(doomed._asdict()).encode())
    try:
        _delete(source, [present[path] for path in order])
    except ReplacedError as error:
        _remove_note(source, note)
        raise SourceChangedError(
            f"{save.name} was saved again while it was being pruned, so {error.filename} and what "
            "else remains of it stay. Its old version is in the archive."
        ) from None
    except PermissionError:  # or the save would be out of sight for good
        with suppress(OSError):
            source.objects.put(note, b"")
        raise
    _remove_note(source, note)


def finish(
    source: BucketSource, leftover: Leftover, archive: Store, options: TransferOptions
) -> None:
    """What a killed prune left goes if the archive still has it. Otherwise it is in sight again."""
    doomed, ledger = leftover.doomed, Ledger(archive, leftover.doomed.run)
    if doomed.archive != archive.uri():
        log.warning(
            f"A prune of {doomed.run} was cut short, and has left objects that only a command with "
            f"--archive {doomed.archive} can delete."
        )
        return
    if ledger.has(MANIFESTS, doomed.version) and not ledger.has(PINS, doomed.version):
        manifest = ledger.manifest(doomed.version)
        wrong = list(confirm(archive, manifest.objects, options, lambda done: None, level="sure"))
        if not (wrong or _unlisted(leftover.objects, (file.path for file, _ in manifest.files))):
            with suppress(ReplacedError):
                _delete(source, list(leftover.objects.values()))
    source.objects.delete(leftover.note)


def remove_pointers(root: str, settings: Settings, snapshot: Snapshot) -> None:
    """Those state files that are still as archived."""
    source = open_bucket(root, settings)
    by_key = {each.key: each for each in source.listed}
    for path, data in snapshot.contents.items():
        if (seen := by_key.get(_prefix_of(root) + path)) and seen.size == len(data):
            with suppress(FileNotFoundError, ReplacedError):
                if source.objects.get(seen) == data:
                    source.objects.delete(seen)


def _prefix_of(root: str) -> str:
    key = bucket_and_key(root)[1]
    return f"{key}/" if key else ""


def _around(root: str, save: Checkpoint) -> str:
    """The least that has to be listed to see all of it."""
    return f"{root}/{save.name}" if save.is_folder and save.name != FINAL_MODEL else root


def _objects_of(source: BucketSource, root: str, save: Checkpoint) -> dict[str, Object]:
    """Its files and, of a folder, all else that lies in it; by their paths within the run."""
    prefix, own = _prefix_of(root), {file.path for file in save.files}
    is_folder = save.is_folder or save.outer_files is not None
    near = _prefix_of(_around(root, save))
    found = {o.key[len(prefix) :]: o for o in source.listed if o.key.startswith(near)}

    def is_inside(path: str) -> bool:
        if save.name == FINAL_MODEL:
            return not path.startswith(OWN_PREFIX)
        return path != save.name and lies_in(path, save.name)

    return {path: o for path, o in found.items() if path in own or (is_folder and is_inside(path))}


def _unlisted(present: Mapping[str, Object], paths: Iterable[str]) -> list[str]:
    """A folder's marker holds nothing that could be lost."""
    others = present.keys() - set(paths)
    return sorted(p for p in others if present[p].size or not present[p].key.endswith("/"))


def _require_archived(
    source: BucketSource, root: str, present: Mapping[str, Object], manifest: Manifest
) -> None:
    """Every byte is read, since an ETag says nothing of what the manifest's hashes are."""
    name = manifest.version.name
    if unlisted := _unlisted(present, (file.path for file, _ in manifest.files)):
        raise SourceChangedError(f"{name} was not pruned: {root}/{unlisted[0]} is not archived.")
    for file, stored in manifest.files:
        location = f"{root}/{file.path}"
        with suppress(ReplacedError, FileNotFoundError):
            if file.path in present and matches(source, location, stored.content):
                continue
        raise SourceChangedError(
            f"{name} was not pruned: {location} differs from its archived copy."
        )


def _require_as_before(
    root: str, settings: Settings, save: Checkpoint, before: Mapping[str, Object]
) -> None:
    now = _objects_of(open_bucket(_around(root, save), settings), root, save)
    if changed := sorted(path for path in {*before, *now} if before.get(path) != now.get(path)):
        raise SourceChangedError(f"{save.name} was not pruned: {root}/{changed[0]} has changed.")


def _deletion_order(paths: Iterable[str], save: Checkpoint) -> list[str]:
    """First what marks it as whole, else its weights, so that no trainer takes the rest for it."""
    weights = {file.path for file in save.files if file.role == "weights"}

    def rank(path: str) -> tuple[bool, ...]:
        return path.endswith("/"), not is_marker(posixpath.basename(path)), path not in weights

    return move_order(sorted(paths, key=rank), save)


def _delete(source: BucketSource, objects: list[Object]) -> None:
    for first in objects[:1]:
        source.objects.delete(first)
    in_parallel(source.objects.delete, objects[1:])


def _remove_note(source: BucketSource, key: str) -> None:
    if note := source.objects.find(key):
        source.objects.delete(note)
