"""The small files that belong to no checkpoint, such as configs and tokenizers, and the rest."""

import posixpath
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from ckptflow.formats.common import hints
from ckptflow.formats.common.damage import MIB
from ckptflow.formats.common.decoding import escape_non_utf8
from ckptflow.formats.common.names import is_backup_name, words_of
from ckptflow.model.checkpoints import OWN_PREFIX, SECRET_PREFIX, FileEntry
from ckptflow.scan.result import RunScan
from ckptflow.scan.secrets import bytes_to_search, holds_a_secret, is_secret_name
from ckptflow.sources.base import Kind, status_at
from ckptflow.text import is_printable

MAX_FILE_BYTES = 50 * MIB
MAX_INCLUDED_BYTES = 1024 * MIB  # of one file that `include` names
MAX_TOTAL_BYTES = 256 * MIB
MAX_FILES = 1000
DATA_SET_FILES = 200  # so many in one folder are samples
_MAX_FOLDERS = 500

_LOG = r"(?i).*\.(?:log|out|err)(?:\.\d+)?|.*tfevents.*|.*\.(?:jsonl|wandb)|std(?:out|err).*"
_TEMPORARY = r".*(?:\.(?:tmp|temp|lock|pid|swp|pyc|part|partial)|-unfinished|\.tmp\w+|~)"
LOG_FOLDERS = ("logs", "log", "tensorboard", "tb")
_FOREIGN = {
    "pyvenv.cfg": "an environment",
    "conda-meta": "an environment",
    "CACHEDIR.TAG": "a cache",
    "dataset_info.json": "data",
    "dataset_dict.json": "data",
}
_KEPT_HIDDEN = (".hydra",)
_SETTINGS_WORDS = {"tokenizer", "vocab", "conf", "config", "configs", "cfg"}
_CODE_WORDS = {"src", "code"}
_SECRET = "may be a secret"
_OUTSIDE = "outside the run's folder"


@dataclass(frozen=True, slots=True)
class FileRules:
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    own_folders: tuple[str, ...] = ()  # real paths: the archive and the catalog
    webhook: str | None = field(default=None, repr=False)


class LeftOut(NamedTuple):
    """A file or, with a final slash, all that is in a folder."""

    path: str
    why: str
    files: int | None = None  # None: not counted
    size: int | None = None


class RunFiles(NamedTuple):
    """Paths start at the run's folder. Those of the folders around it start with `../`."""

    taken: tuple[FileEntry, ...] = ()
    left_out: tuple[LeftOut, ...] = ()


def matches(path: str, globs: Sequence[str]) -> bool:
    """A glob without a slash fits a name at any depth. What fits a folder fits all within it."""
    names = path.split("/")
    paths = ["/".join(names[: end + 1]) for end in range(len(names))]
    for each in (text.removeprefix("./").strip("/") for text in globs):
        forms = {each, each.replace("**/", "")}
        if any(fnmatchcase(p, form) for form in forms for p in (paths if "/" in form else names)):
            return True
    return False


def find_run_files(scan: RunScan, rules: FileRules, *, count: bool = False) -> RunFiles:
    """Folders that are left out are entered only to `count` what they hold."""
    withheld = [LeftOut(file.path, _SECRET, 1, file.size) for file in scan.withheld]
    if scan.only or scan.origin != scan.root or not scan.checkpoints:
        return RunFiles(left_out=tuple(withheld))
    taken, left_out = _Walk(scan, rules, count).run()
    return RunFiles(taken, tuple(sorted([*left_out, *withheld], key=lambda each: each.path)))


class _Walk:
    def __init__(self, scan: RunScan, rules: FileRules, count: bool) -> None:
        self._scan, self._source, self._rules, self._count = scan, scan.source, rules, count
        self._home = scan.home or scan.root
        self._skipped = {*rules.own_folders, *scan.neighbours, *scan.owned}
        self._skipped |= {f"{each.location}/{name}" for each in scan.above for name in each.ways}
        self._above = [each.location for each in scan.above]
        self._taken: list[FileEntry] = []
        self._left_out: list[LeftOut] = []
        self._budget = [MAX_FILES, MAX_TOTAL_BYTES]

    def run(self) -> RunFiles:
        above = [(at, None if is_shared else _OUTSIDE) for at, _, is_shared in self._scan.above]
        for start in [(self._home, None), *above]:
            pending: list[tuple[str, str | None]] = [start]
            for number, (folder, why) in enumerate(pending):  # the shallow ones first
                why = why or ("too many folders" if number > _MAX_FOLDERS else None)
                pending += self._read(
                    folder, None if number and self._leads_to_run(folder) else why
                )
        return RunFiles(tuple(sorted(self._taken)), tuple(sorted(self._left_out)))

    def _leads_to_run(self, folder: str) -> bool:
        return f"{self._scan.root}/".startswith(f"{folder}/")

    def _fits(self, location: str, globs: Sequence[str]) -> bool:
        """From the run's folder, or from one around it."""
        folders = {self._scan.root, self._home, *self._above}
        tops = (top for top in folders if location.startswith(f"{top}/"))
        return bool(globs) and any(matches(location[len(top) + 1 :], globs) for top in tops)

    def _list(self, folder: str) -> dict[str, Kind]:
        return {
            name: kind
            for name, kind in self._source.list(folder)
            if not name.startswith(OWN_PREFIX) or name.startswith(SECRET_PREFIX)
            if f"{folder}/{name}" not in self._skipped
        }

    def _read(self, folder: str, why: str | None) -> Iterator[tuple[str, str | None]]:
        """`why` says why its files are left out unless they are included."""
        if why and folder not in self._above and not self._may_include(folder):
            self._leave_folder(folder, why)
            return
        try:
            kinds = self._list(folder)
        except OSError:
            self._left_out.append(LeftOut(f"{self._scan.path_to(folder)}/", "unreadable"))
            return
        if not self._leads_to_run(folder) and not why and (why := _why_by_content(kinds)):
            yield from self._read(folder, why)
            return
        for name in sorted(kinds):
            location = f"{folder}/{name}"
            if kinds[name] != "folder":
                self._judge(location, kinds[name], why)
            elif self._fits(location, self._rules.exclude) and not self._leads_to_run(location):
                self._leave_folder(location, "excluded")
            else:
                yield location, why or self._why_folder(folder, name)

    def _why_folder(self, parent: str, name: str) -> str | None:
        why = _why_by_name(name)
        if parent in self._above:
            return why or (None if words_of(name) & _SETTINGS_WORDS else _OUTSIDE)
        # `configs/data/` and `src/data/` only describe data.
        describes = words_of(posixpath.basename(parent)) & (_SETTINGS_WORDS | _CODE_WORDS)
        return None if why == "data" and describes and not self._leads_to_run(parent) else why

    def _may_include(self, folder: str) -> bool:
        """`*.log` reaches into `logs/`, but only a glob that names a cache reaches into that."""
        name = posixpath.basename(folder)
        if self._fits(folder, [each for each in self._rules.include if each.strip("*/")]):
            return True
        if any(name in each.split("/") for each in self._rules.include):
            return True
        return bool(self._rules.include) and not (
            hints.is_tool_folder(name) or hints.says_data_folder(name) or self._is_foreign(folder)
        )

    def _is_foreign(self, folder: str) -> bool:
        return any(status_at(self._source, f"{folder}/{name}") for name in _FOREIGN)

    def _leave_folder(self, folder: str, why: str) -> None:
        if not self._count:
            self._left_out.append(LeftOut(f"{self._scan.path_to(folder)}/", why))
            return
        files = size = 0
        pending = [folder]
        for each in pending:
            try:
                kinds = self._list(each)
            except OSError:
                continue
            pending += [f"{each}/{name}" for name, kind in kinds.items() if kind == "folder"]
            for name in (name for name, kind in kinds.items() if kind != "folder"):
                status = status_at(self._source, f"{each}/{name}")
                files, size = files + 1, size + (status.size if status else 0)
        if files:
            self._left_out.append(LeftOut(f"{self._scan.path_to(folder)}/", why, files, size))

    def _judge(self, location: str, kind: Kind, why: str | None) -> None:
        if (status := status_at(self._source, location)) is None:
            return
        path, name, size = self._scan.path_to(location), posixpath.basename(location), status.size
        is_included = self._fits(location, self._rules.include)
        if name.startswith(SECRET_PREFIX):
            why = _SECRET
        elif self._fits(location, self._rules.exclude):
            why = "excluded"
        elif kind != "file":
            why = "a link" if kind == "link" else "no regular file"
        elif "\\" in path or not is_printable(escape_non_utf8(path)):
            why = "an unusable name"
        elif is_included:
            why = "too large" if size > MAX_INCLUDED_BYTES else None
        else:
            why = why or _why_not(name, size) or self._spend(size)
        if why is None and not self._is_asked_for(location):
            why = self._why_secret(location)
        if why:
            self._left_out.append(LeftOut(path, why, 1, size))
        else:
            self._taken.append(FileEntry(path, "other", size, status.mtime_ns, status.token))

    def _spend(self, size: int) -> str | None:
        if self._budget[0] == 0 or self._budget[1] < size:
            return "over the limit for a run"
        self._budget = [self._budget[0] - 1, self._budget[1] - size]
        return None

    def _is_asked_for(self, location: str) -> bool:
        """Only a glob that spells out a secret's name takes it."""
        name = posixpath.basename(location)
        return self._fits(location, [g for g in self._rules.include if g.split("/")[-1] == name])

    def _why_secret(self, location: str) -> str | None:
        names = [name for name in self._scan.path_to(location).split("/") if name != ".."]
        if any(map(is_secret_name, names)):
            return _SECRET
        try:
            with self._source.open(location) as file:
                head = file.read(bytes_to_search(names[-1], MAX_FILE_BYTES))
        except OSError:
            return "unreadable"
        return _SECRET if holds_a_secret(head, self._rules.webhook) else None


def _why_by_name(folder: str) -> str | None:
    if is_secret_name(folder):
        return _SECRET
    if hints.is_tool_folder(folder) and folder not in _KEPT_HIDDEN:
        return "a cache or a tool's folder"
    if is_backup_name(folder):
        return "a copy"
    if folder in LOG_FOLDERS:
        return "logs"
    is_data = hints.says_data_folder(folder) and not words_of(folder) & {"tokenizer", "config"}
    return "data" if is_data else None


def _why_by_content(kinds: dict[str, Kind]) -> str | None:
    return why_foreign(kinds) or ("data" if len(kinds) >= DATA_SET_FILES else None)


def why_foreign(names: Container[str]) -> str | None:
    """For a folder that says by one of its entries what it is."""
    if "ckptflow.json" in names and "runs" in names:
        return "an archive"
    return next((why for name, why in _FOREIGN.items() if name in names), None)


def why_no_state(name: str) -> str | None:
    if is_secret_name(name):
        return _SECRET
    if re.fullmatch(_LOG, name):
        return "a log"
    if re.fullmatch(_TEMPORARY, name):
        return "temporary"
    return "data" if hints.is_media(name) else None


def _why_not(name: str, size: int) -> str | None:
    if name.startswith(".") and not (hints.is_marker(name) or is_secret_name(name)):
        return "hidden"
    if why := why_no_state(name):
        return why
    suffix = hints.suffix_of(name)
    is_table = suffix in ("csv", "tsv") or not hints.is_plain_file(name)
    is_named = hints.says_data(name) and not hints.says_side_file(name)
    is_small_part = bool(words_of(name) & {"stats", "mean", "std", "labels"}) and size < MIB
    if is_table and is_named and not is_small_part:
        return "data"
    return "too large" if size > MAX_FILE_BYTES else None
