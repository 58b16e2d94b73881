"""Finds the runs in a source from names, file status and state files alone."""

import gc
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ckptflow.errors import UsageError
from ckptflow.formats import tensorflow
from ckptflow.formats.common.decoding import LFS_CAUSE, decode, escape_non_utf8, is_lfs_pointer
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder, describe_os_error, open_regular
from ckptflow.formats.common.names import final_name, is_save_name
from ckptflow.formats.common.roles import role_of
from ckptflow.formats.containers.tf_state import STATE_FILE, looks_like_state
from ckptflow.model.saves import Problem, RunScan, ScanOptions
from ckptflow.scan.folder_saves import holds_checkpoints, recognise
from ckptflow.scan.lfs_listing import LISTING_FILE, looks_like_listing
from ckptflow.scan.links import resolve_links, resolve_outside_links
from ckptflow.scan.listings import claim_listing
from ckptflow.scan.patterns import Pattern, compile_pattern
from ckptflow.scan.runs import read_folder, read_tree

_HEAD_BYTES = 65536
_MAX_SNIFFED_FILES = 500
_MAX_ALIASES = 1000  # a folder with more links than this is a data set
_NOT_STATE_FILES = (".py", ".sh", ".json", ".jsonl", ".yaml", ".yml", ".png", ".jpg", ".ipynb")
_REMEDY = "give a run folder, a checkpoint, a TensorFlow state file or a .gitattributes"


def discover(source: Path, options: ScanOptions) -> list[RunScan]:
    """The runs in a source; none if it holds nothing usable.

    Raises UsageError for a source that is missing, unreadable or a file of another kind.
    """
    try:
        patterns = [compile_pattern(text) for text in options.patterns]
    except ValueError as error:
        raise UsageError(str(error)) from None
    scanner = _Scanner(source, patterns, frozenset(map(str, options.exclude)))
    with _collector_paused():
        return scanner.scan(os.path.realpath(source))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Records hold no cycles, and walking a million of them again and again doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Scanner:
    def __init__(self, source: Path, patterns: Sequence[Pattern], exclude: frozenset[str]) -> None:
        self._source = source
        self._patterns = patterns
        self._exclude = exclude

    def _refuse(self, cause: str) -> UsageError:
        return UsageError(escape_non_utf8(f"{self._source}: {cause}"))

    def scan(self, location: str) -> list[RunScan]:
        try:
            mode = os.stat(location).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return self._scan_prefix(location)
        except OSError as error:
            raise self._refuse(describe_os_error(error)) from None
        if stat.S_ISDIR(mode):
            return self._scan_folder(location)
        if stat.S_ISREG(mode):
            return self._scan_file(location)
        raise self._refuse(f"a pipe or a device, which cannot be scanned; {_REMEDY}")

    def _scan_folder(self, location: str) -> list[RunScan]:
        top = self._open(location)
        if top.error:
            raise self._refuse(describe_os_error(top.error))
        if top.is_archive or location in self._exclude:
            return []
        if self._may_be_checkpoint(top) and (run := self._scan_one(location)):
            return [run]
        # A source that is a link is named as the user knows it.
        name = escape_non_utf8(os.path.basename(os.path.abspath(self._source))) or "root"
        runs: list[RunScan] = []
        links: list[str] = []
        for prefix, draft in read_tree(top, self._patterns):
            self._read_own_listing(draft)
            runs += _as_runs(draft, f"{name}/{prefix}".rstrip("/"))
            if not prefix:
                runs += self._sniff_lone_files(draft, name)
            if len(draft.links) <= _MAX_ALIASES:
                links += [f"{location}/{prefix}{link}" for link in draft.links]
        resolve_outside_links(runs, links)
        return sorted(runs, key=lambda run: run.name)

    def _scan_prefix(self, location: str) -> list[RunScan]:
        """A TensorFlow checkpoint goes by a prefix, which is no file."""
        if run := self._scan_one(location):
            return [run]
        if os.path.islink(self._source):
            raise self._refuse("the link leads to nothing; give the folder that holds the saves")
        raise self._refuse("no such file or folder; check the path, and that its disk is mounted")

    def _scan_file(self, location: str) -> list[RunScan]:
        parent, name = os.path.split(location)
        try:
            with open_regular(location) as file:
                head = file.read(_HEAD_BYTES)
        except OSError as error:
            raise self._refuse(describe_os_error(error)) from None
        folder = self._open(parent)
        if folder.error:
            raise self._refuse(f"its folder {describe_os_error(folder.error)}")
        name = escape_non_utf8(name)
        text = decode(head, "replace")
        is_listing = looks_like_listing(text, anywhere=True)
        is_state = looks_like_state(text, anywhere=True)
        if (name == STATE_FILE and not is_listing) or (name == LISTING_FILE and not is_state):
            draft = read_folder(folder, self._patterns, name)
            self._read_own_listing(draft)
            return _as_runs(draft, folder.name or "root")
        if "\0" not in text and (is_state or is_listing):
            return self._scan_lone_file(folder, name, _stem(name), is_state=is_state)
        if run := self._scan_one(location):
            return [run]
        if is_lfs_pointer(head):
            raise self._refuse(LFS_CAUSE)
        cause = "not a checkpoint, a state file or a listing" if head else "the file is empty"
        raise self._refuse(f"{cause}; {_REMEDY}")

    def _open(self, location: str) -> Folder:
        return Folder(escape_non_utf8(os.path.basename(location)), location, self._exclude)

    def _may_be_checkpoint(self, folder: Folder) -> bool:
        """Spares the look at the parent, which may be large, for a folder that is plainly a run."""
        name = final_name(folder.name)
        if any(pattern.parse(name) for pattern in self._patterns):
            return True
        if holds_checkpoints(folder):
            return False
        is_hollow_step = folder.is_empty and name[-1:].isdecimal()
        return is_save_name(name) or is_hollow_step or recognise(folder)[0] is not None

    def _scan_one(self, location: str) -> RunScan | None:
        """The parent as a run, if it takes this file, folder or prefix for one of its saves."""
        parent, name = os.path.split(location)
        name = escape_non_utf8(name)
        folder = self._open(parent)
        # A part of a checkpoint, such as its weights or its DeepSpeed tag, stands for the whole.
        is_part = name and os.path.exists(location) and self._may_be_checkpoint(folder)
        if is_part and (whole := self._scan_one(parent)):
            return whole
        draft = read_folder(folder, self._patterns, name)
        for save in draft.saves:
            if not save.listed and (save.name == name or any(f.path == name for f in save.files)):
                [run] = _as_runs(draft, draft.folder.name or "root")
                return replace(
                    run,
                    saves=[other for other in run.saves if other.name == save.name],
                    pointers=[pointer for pointer in run.pointers if pointer.target == save.name],
                    links={link: to for link, to in run.links.items() if to == save.name},
                    problems=[],
                    only=save.name,
                )
        return None

    def _read_own_listing(self, draft: RunDraft) -> None:
        if LISTING_FILE in draft.unclaimed_files:
            claim_listing(draft, LISTING_FILE, self._patterns, in_clone=True)

    def _sniff_lone_files(self, draft: RunDraft, run_name: str) -> Iterator[RunScan]:
        names = [
            name
            for name in draft.unclaimed_files
            if not name.endswith(_NOT_STATE_FILES)
            # TensorFlow's `checkpoint.tmp<hex>`, and backups of the state file beside it
            and not name.startswith((".", f"{STATE_FILE}.tmp"))
            and not (name.startswith(STATE_FILE) and STATE_FILE in draft.folder.files)
        ]
        names.sort(key=lambda name: (not name.endswith(".txt"), name))
        taken = {escape_non_utf8(child) for child in draft.folder.subfolders}
        for name in names[:_MAX_SNIFFED_FILES]:
            if role_of(name) != "other":
                continue
            head = decode(draft.folder.peek(name, 4096), "replace")
            is_state = looks_like_state(head, anywhere=False)
            if is_state or looks_like_listing(head, anywhere=False):
                stem = name if _stem(name) in taken else _stem(name)
                taken.add(stem)
                yield from self._scan_lone_file(
                    draft.folder, name, f"{run_name}/{stem}", is_state=is_state
                )

    def _scan_lone_file(
        self, folder: Folder, name: str, run_name: str, *, is_state: bool
    ) -> list[RunScan]:
        if name not in folder.files:
            raise self._refuse("the file has vanished, or its name is reserved for ckptflow")
        draft = RunDraft(folder)
        draft.links.clear()
        if is_state:
            tensorflow.claim_lone_state(draft, name)
        else:
            claim_listing(draft, name, self._patterns, in_clone=False)
        return [replace(run, origin=run.root / name) for run in _as_runs(draft, run_name)]


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _as_runs(draft: RunDraft, name: str) -> list[RunScan]:
    """The draft as a run, if there is anything to say about it."""
    if not draft.saves and not draft.problems and not draft.pointers:
        return []
    location = draft.folder.location or ""
    root = escape_non_utf8(location)
    saves = draft.saves
    if root != location:
        problem = Problem("unreadable", f"{root}: the folder's path is not UTF-8; rename it")
        saves = [save._replace(problems=(problem,)) for save in saves]
    if any(save.files or save.is_folder for save in saves):
        saves.sort(key=lambda save: (save.series, save.step or 0, save.name))
    run = RunScan(
        name=name,
        root=Path(root),
        origin=Path(root),
        saves=saves,
        pointers=draft.pointers,
        state_files=sorted(draft.state_files),
        problems=draft.problems,
    )
    resolve_links(run, draft.links)
    return [run]
