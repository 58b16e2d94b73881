"""Finds the runs in a source from names, file status and state files alone."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from ckptflow.errors import UsageError
from ckptflow.formats import tensorflow
from ckptflow.formats.common import hints
from ckptflow.formats.common.decoding import LFS_CAUSE, is_lfs_pointer
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder, describe_os_error
from ckptflow.formats.common.names import final_name, is_save_name
from ckptflow.formats.common.roles import role_of
from ckptflow.formats.containers.tf_state import STATE_FILE, looks_like_state
from ckptflow.formats.table import FORMATS
from ckptflow.model.checkpoints import FINAL_MODEL
from ckptflow.scan.folder_saves import holds_checkpoints, recognise
from ckptflow.scan.lfs_listing import LISTING_FILE, looks_like_listing
from ckptflow.scan.linked_saves import MAX_LINKS
from ckptflow.scan.links import with_links, with_outside_links, without_borrowers
from ckptflow.scan.listings import claim_listing
from ckptflow.scan.nearest import leave_data_alone
from ckptflow.scan.net import with_unknown_files
from ckptflow.scan.own_copies import without_own_copies
from ckptflow.scan.patterns import Pattern, compile_pattern, first_match
from ckptflow.scan.result import RunScan, ScanOptions
from ckptflow.scan.runs import read_folder, read_tree
from ckptflow.scan.surroundings import with_surroundings
from ckptflow.scan.withholding import without_secrets
from ckptflow.sources.aside import saves_aside
from ckptflow.sources.base import FileSource, kind_at
from ckptflow.sources.locations import open_source
from ckptflow.sources.uris import is_uri
from ckptflow.text import decode_text

_HEAD_BYTES = 65536
_MAX_SNIFFED_FILES = 500
_NOT_STATE_FILES = (".py", ".sh", ".json", ".jsonl", ".yaml", ".yml", ".png", ".jpg", ".ipynb")
_REMEDY = "give a run folder, a checkpoint, a TensorFlow state file or a .gitattributes"


def discover(
    location: str | os.PathLike[str], options: ScanOptions, source: FileSource | None = None
) -> list[RunScan]:
    """The runs at a location, which may be relative; none if it holds nothing usable.

    Raises UsageError for one that is missing, unreadable or a file of another kind.
    """
    try:
        patterns = [compile_pattern(text) for text in options.patterns]
    except ValueError as error:
        raise UsageError(str(error)) from None
    given = str(location)
    source = open_source(given) if source is None else source
    # Unlike `normpath` it leaves `..`, whose meaning depends on links.
    tidied = given if is_uri(given) else str(PurePosixPath(given))
    scanner = _Scanner(source, tidied, patterns, options)
    runs = scanner.scan_nearest() if options.nearest else scanner.scan()
    return [without_secrets(run, options) for run in runs]


class _Scanner:
    def __init__(
        self, source: FileSource, given: str, patterns: Sequence[Pattern], options: ScanOptions
    ) -> None:
        self._source = source
        self._given = given  # the location as the user wrote it
        self._patterns = patterns
        self._options, self._exclude = options, frozenset(options.exclude)
        self._trusts_names: bool | None = None  # None: all is walked
        self._has_skipped = False

    def _refuse(self, cause: str) -> UsageError:
        return UsageError(f"{self._given}: {cause}")

    def _given_name(self) -> str:
        """A source that is a link is named as the user knows it."""
        path = posixpath.normpath(self._given)
        if posixpath.basename(path) in (".", ".."):
            path = self._source.resolve(path)
        return posixpath.basename(path) or "root"

    def scan_nearest(self) -> list[RunScan]:
        """Folders named like data are entered only if there is no save elsewhere."""
        self._trusts_names = True
        runs = self.scan()
        saves = [save for run in runs for save in run.known]
        if self._has_skipped and any(s.name == FINAL_MODEL and s.is_folder for s in saves):
            self._trusts_names = None  # whatever lies in such a folder is a part of it
            return self.scan()
        if self._has_skipped and not saves:
            self._trusts_names = False
            return self.scan()
        return runs

    def _narrow(self, folder: Folder) -> None:
        if (by_name := self._trusts_names) is not None:
            self._has_skipped |= leave_data_alone(folder, self._patterns, by_name=by_name)

    def scan(self) -> list[RunScan]:
        location = self._source.resolve(self._given)
        try:
            kind = self._source.stat(location, follow=True).kind
        except (FileNotFoundError, NotADirectoryError):
            return self._scan_prefix(location)
        except OSError as error:
            raise self._refuse(describe_os_error(error)) from None
        if kind == "folder":
            return self._scan_folder(location)
        if kind == "file":
            return self._scan_file(location)
        raise self._refuse(f"a pipe or a device, which cannot be scanned; {_REMEDY}")

    def _scan_folder(self, location: str) -> list[RunScan]:
        top = self._open(location)
        if top.error:
            raise self._refuse(describe_os_error(top.error))
        if top.is_archive or location in self._exclude:
            return []
        self._narrow(top)
        if self._may_be_checkpoint(top) and (run := self._scan_one(location)):
            return [run]
        name = self._given_name()
        runs: list[RunScan] = []
        links: list[str] = []
        notes: list[str] = []
        for prefix, draft in read_tree(top, self._patterns, self._narrow):
            self._read_own_listing(draft)
            notes += () if draft.checkpoints else draft.notes
            runs += _as_runs(self._source, draft, f"{name}/{prefix}".rstrip("/"))
            if not prefix:
                runs += self._sniff_lone_files(draft, name)
            aliases = draft.links if len(draft.links) <= MAX_LINKS else []
            links += [f"{location}/{prefix}{link}" for link in (*aliases, *draft.followed)]
        runs = with_surroundings(without_borrowers(runs), location)
        runs = with_unknown_files(runs, self._source, location, name, self._options, links)
        runs = sorted(with_outside_links(runs, self._source, links), key=lambda run: run.name)
        # What is said of a folder that is no run goes with the first one.
        return [replace(run, notes=(*run.notes, *notes)) for run in runs[:1]] + runs[1:]

    def _scan_prefix(self, location: str) -> list[RunScan]:
        """A TensorFlow checkpoint goes by a prefix, which is no file."""
        parent, name = posixpath.split(self._given)
        if is_uri(location):
            # Reading the parent as a run would take a listing of each of its folders.
            suffixes = (suffix for each in FORMATS.values() for suffix in each.index_suffixes)
            has_files = any(kind_at(self._source, location + suffix) for suffix in suffixes)
            if has_files and (run := self._scan_one(location)):
                return [run]
            raise self._refuse("no object has this prefix; check the URI and the endpoint")
        if run := self._scan_one(location):
            return [run]
        unresolved = posixpath.join(self._source.resolve(parent or "."), name)
        if kind_at(self._source, unresolved) == "link":
            raise self._refuse("the link leads to nothing; give the folder that holds the saves")
        raise self._refuse("no such file or folder; check the path, and that its disk is mounted")

    def _scan_file(self, location: str) -> list[RunScan]:
        parent, name = posixpath.split(location)
        try:
            with self._source.open(location) as file:
                head = file.read(_HEAD_BYTES)
        except OSError as error:
            raise self._refuse(describe_os_error(error)) from None
        folder = self._open(parent)
        if folder.error:
            raise self._refuse(f"its folder {describe_os_error(folder.error)}")
        text = decode_text(head, "replace")
        is_listing = looks_like_listing(text, anywhere=True)
        is_state = looks_like_state(text, anywhere=True)
        if (name == STATE_FILE and not is_listing) or (name == LISTING_FILE and not is_state):
            draft = read_folder(folder, self._patterns, name)
            self._read_own_listing(draft)
            return _as_runs(self._source, draft, folder.name or "root")
        if "\0" not in text and (is_state or is_listing):
            return self._scan_lone_file(folder, name, posixpath.splitext(name)[0], is_state)
        if run := self._scan_one(location):
            return [run]
        if is_lfs_pointer(head):
            raise self._refuse(LFS_CAUSE)
        cause = "not a checkpoint, a state file or a listing" if head else "the file is empty"
        raise self._refuse(f"{cause}; {_REMEDY}")

    def _open(self, location: str) -> Folder:
        name = posixpath.basename(location)
        return Folder(name, self._source, location, self._exclude)

    def _may_be_checkpoint(self, folder: Folder) -> bool:
        """Spares the look at the parent, which may be large, for a folder that is plainly a run."""
        name = final_name(folder.name)
        if first_match(self._patterns, name):
            return True
        if holds_checkpoints(folder):
            return False
        is_hollow_step = folder.is_empty and name[-1:].isdecimal()
        is_named = is_save_name(name) or hints.is_plain_save_name(name)
        return is_named or is_hollow_step or recognise(folder)[0] is not None

    def _scan_one(self, location: str) -> RunScan | None:
        """The parent as a run, if it takes this file, folder or prefix for one of its saves."""
        parent, name = posixpath.split(location)
        folder = self._open(parent)
        # A part of a checkpoint, such as its weights or its DeepSpeed tag, stands for the whole.
        exists = name and kind_at(self._source, location, follow=True)
        if exists and self._may_be_checkpoint(folder) and (whole := self._scan_one(parent)):
            return whole
        draft = read_folder(folder, self._patterns, name)
        for save in draft.checkpoints:
            if not save.listed and (save.name == name or any(f.path == name for f in save.files)):
                [run] = _as_runs(self._source, draft, draft.folder.name or "root")
                return replace(
                    run,
                    checkpoints=tuple(s for s in run.checkpoints if s.name == save.name),
                    pointers=tuple(p for p in run.pointers if p.target == save.name),
                    links={link: to for link, to in run.links.items() if to == save.name},
                    problems=(),
                    aside=(),
                    only=save.name,
                )
        return None

    def _read_own_listing(self, draft: RunDraft) -> None:
        if LISTING_FILE in draft.unclaimed_files:
            claim_listing(draft, LISTING_FILE, self._patterns, in_clone=True)

    def _sniff_lone_files(self, draft: RunDraft, run_name: str) -> Iterator[RunScan]:
        # The state file's temporary copies, and the backups beside it, are no runs.
        copies = STATE_FILE if STATE_FILE in draft.folder.files else f"{STATE_FILE}.tmp"
        names = [
            name
            for name in draft.unclaimed_files
            if not name.endswith(_NOT_STATE_FILES) and not name.startswith((".", copies))
        ]
        names.sort(key=lambda name: (not name.endswith(".txt"), name))
        taken = set(draft.folder.subfolders)
        for name in names[:_MAX_SNIFFED_FILES]:
            if role_of(name) != "other":
                continue
            head = decode_text(draft.folder.peek(name, 4096), "replace")
            is_state = looks_like_state(head, anywhere=False)
            if is_state or looks_like_listing(head, anywhere=False):
                stem = posixpath.splitext(name)[0]
                stem = name if stem in taken else stem
                taken.add(stem)
                yield from self._scan_lone_file(draft.folder, name, f"{run_name}/{stem}", is_state)

    def _scan_lone_file(
        self, folder: Folder, name: str, run_name: str, is_state: bool
    ) -> list[RunScan]:
        if name not in folder.files:
            raise self._refuse("the file has vanished, or its name is reserved for ckptflow")
        draft = RunDraft(folder)
        draft.links.clear()
        draft.followed.clear()
        if is_state:
            tensorflow.claim_lone_state(draft, name)
        else:
            claim_listing(draft, name, self._patterns, in_clone=False)
        runs = _as_runs(self._source, draft, run_name)
        return [replace(run, origin=posixpath.join(run.root, name), aside=()) for run in runs]


def _as_runs(source: FileSource, draft: RunDraft, name: str) -> list[RunScan]:
    """The draft as a run, if there is anything to say about it."""
    location = draft.folder.location
    aside = () if is_uri(location) else saves_aside(source, location, draft.folder.own)
    if not (draft.checkpoints or draft.problems or draft.pointers or aside):
        return []
    saves = draft.checkpoints
    if any(save.files or save.is_folder for save in saves):
        saves = sorted(saves, key=lambda save: (save.series, save.step or 0, save.name))
    run = RunScan(
        name=name,
        source=source,
        root=location,
        origin=location,
        checkpoints=tuple(saves),
        aside=aside,
        pointers=tuple(draft.pointers),
        state_files=tuple(sorted(draft.state_files)),
        followed=draft.followed,
        problems=tuple(draft.problems),
        notes=tuple(draft.notes),
    )
    return [with_links(without_own_copies(run), draft.links)]
