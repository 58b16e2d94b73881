"""What may be a save although no format knows it, so that nobody trains from scratch beside it."""

import heapq
import re
from collections.abc import Container, Iterator
from typing import Literal
from urllib.parse import unquote

from ckptflow.formats.common import hints
from ckptflow.formats.common.content import is_text
from ckptflow.formats.common.decoding import is_lfs_pointer
from ckptflow.formats.common.folders import describe_os_error
from ckptflow.formats.common.names import is_backup_name
from ckptflow.formats.containers.hdf5 import HDF5_MAGIC
from ckptflow.formats.containers.zips import ZIP_MAGIC
from ckptflow.model.checkpoints import OWN_PREFIX
from ckptflow.scan.patterns import compile_pattern
from ckptflow.scan.result import ScanOptions
from ckptflow.sources.base import FileSource, Kind, kind_at
from ckptflow.sources.uris import is_uri

# What the names of the folders above say that a file is. They are searched in this order.
_Setting = Literal["saves", "anything", "data"]
_SETTINGS: tuple[_Setting, ...] = ("saves", "anything", "data")

_MAX_FOUND = 20
_MAX_FOLDERS = 2000
_MAX_NAMES = 500_000
_MAX_READS = 2000
_MAX_ALIKE = 8  # of names in one folder that differ only in their digits
_DATA_SET_FILES = 200  # so many alike, with no word for a save, are samples
_HEAD_BYTES = 1024

_DIGITS = re.compile(r"\d+")
_ARRAY_MARKERS = {".zarray", ".zgroup", "zarr.json"}
_MODEL_MAGIC = {
    ZIP_MAGIC: "a zip file",
    HDF5_MAGIC: "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"GGUF": "a GGUF model",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}
_PLAIN_MAGIC = (
    *(b"\x7fELF", b"\x89PNG", b"\xff\xd8\xff", b"%PDF", b"RIFF"),
    *(b"PAR1", b"ARROW1", b"SQLite format"),
)
_ODD_KEY = "is an object whose key no file could have, as with '//' or '..' in it"
_TEXT_MODELS = (b'{"learner"', b"tree\nversion=")  # XGBoost's and LightGBM's


class _Unreadable(str):
    """A reason that the scan reports by itself."""


def possible_saves(source: FileSource, root: str, options: ScanOptions) -> list[tuple[str, str]]:
    """Up to twenty paths within `root`, each with the reason. The folder need not exist."""
    found = []
    for path, why in _Search(source, source.resolve(root), options).run():
        found.append((path, why))
        if len(found) == _MAX_FOUND:
            break
    return sorted(found)


def likely_saves(
    source: FileSource, root: str, options: ScanOptions, known: Container[str]
) -> list[tuple[str, str]]:
    """Beside `known` locations a path must be named like a save. Reasons start with a verb."""
    found: dict[str, tuple[str, str]] = {}
    for path, why in _Search(source, root, options, known).run():
        names = path.split("/")
        is_named = why == _ODD_KEY or _says_save(path)
        is_other = any(hints.says_input(name) or is_backup_name(name) for name in names)
        if is_named and not is_other and not isinstance(why, _Unreadable):
            why = why if why.startswith(("is ", "holds ")) else f"is {why}"
            found.setdefault(_DIGITS.sub("0", path), (path, why))
        if len(found) == _MAX_FOUND:
            break
    return sorted(found.values())


def _is_odd_save(name: str) -> bool:
    """Whether an object that no file can stand for, by its name in a listing, may be a save's."""
    return _says_save(unquote(name))


def _says_save(path: str) -> bool:
    return any(map(hints.says_save, path.split("/")[-2:])) or hints.has_model_suffix(path)


class _Search:
    def __init__(
        self, source: FileSource, root: str, options: ScanOptions, known: Container[str] = ()
    ) -> None:
        self._source, self._root, self._known = source, root, known
        self._patterns = [compile_pattern(text) for text in options.patterns]
        self._entered = {root, *options.exclude}
        self._pending: list[tuple[int, int, str, str]] = [
            (_SETTINGS.index("anything"), 0, "", root)
        ]
        self._names = self._reads = 0

    def run(self) -> Iterator[tuple[str, str]]:
        for _ in range(_MAX_FOLDERS):
            if not self._pending or self._names > _MAX_NAMES:
                return
            order, _, path, location = heapq.heappop(self._pending)
            yield from self._search(path, location, _SETTINGS[order])

    def _search(self, path: str, location: str, setting: _Setting) -> Iterator[tuple[str, str]]:
        try:
            kinds = dict(self._source.list(location))
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            if setting != "data":
                yield path or ".", _Unreadable(f"the folder {describe_os_error(error)}")
            return
        self._names += len(kinds)
        if path and _is_foreign(kinds):
            return
        if setting != "data" and not _ARRAY_MARKERS.isdisjoint(kinds):
            yield path or ".", "holds zarr arrays"
            return
        if kinds and not self._known and self._is_numbered_checkpoint(path.rpartition("/")[2]):
            yield path, "is named like a checkpoint"
            return
        unknown = {n: kind for n, kind in kinds.items() if f"{location}/{n}" not in self._known}
        if self._known:  # a link is an alias or an input, or the scan would have followed it
            unknown = {name: kind for name, kind in unknown.items() if kind != "link"}
        for names in _alike(unknown):
            is_data_set = len(names) >= _DATA_SET_FILES and setting != "saves"
            for name in sorted(names)[-_MAX_ALIKE:]:
                inner = f"{path}/{name}" if path else name
                own = "data" if is_data_set and not hints.says_save(name) else setting
                if why := self._judge(inner, f"{location}/{name}", kinds, own):
                    yield inner, why

    def _is_numbered_checkpoint(self, name: str) -> bool:
        if any(pattern.parse(name) for pattern in self._patterns):
            return True
        return bool(re.match(r"(?i)(?:checkpoint|ckpt)[-_=.]?\d", name))

    def _judge(
        self, path: str, location: str, beside: dict[str, Kind], setting: _Setting
    ) -> str | None:
        name = path.rpartition("/")[2]
        kind: Kind | None = beside[name]
        if name.startswith((OWN_PREFIX, "._")):
            return None
        if kind == "link":
            if hints.says_input(name) or (setting == "data" and not hints.says_save(name)):
                return None
            location = self._source.resolve(location)
            if (kind := kind_at(self._source, location, follow=True)) is None:
                is_save = self._is_numbered_checkpoint(name) or _is_named_like_a_save(name, setting)
                return "a link that leads nowhere; is its disk mounted?" if is_save else None
        if kind == "folder":
            self._enter(path, location, setting)
        elif kind == "file" and not _is_accounted_for(name, beside, setting):
            return self._judge_file(name, location, setting)
        elif kind == "special" and is_uri(location) and _is_odd_save(name):
            return _ODD_KEY
        return None

    def _enter(self, path: str, location: str, setting: _Setting) -> None:
        name = path.rpartition("/")[2]
        leads_up = self._root.startswith(location.removesuffix("/") + "/")
        if hints.is_tool_folder(name) or location in self._entered or leads_up:
            return
        if hints.says_checkpoint(name) or (setting != "data" and hints.says_save(name)):
            setting = "saves"
        elif setting != "saves" and hints.says_data_folder(name):
            setting = "data"
        self._entered.add(location)
        heapq.heappush(self._pending, (_SETTINGS.index(setting), path.count("/"), path, location))

    def _judge_file(self, name: str, location: str, setting: _Setting) -> str | None:
        is_plain = hints.is_plain_file(name)
        is_log = is_plain if self._known else hints.suffix_of(name) in ("log", "out")
        if self._is_numbered_checkpoint(name) and not is_log:
            return "is named like a checkpoint"
        is_named = hints.says_save(name.removesuffix(".model"))  # a tokenizer's suffix too
        if is_plain and not (is_named and name.endswith((".json", ".txt"))):
            return None
        if not is_named and (setting == "data" or self._reads >= _MAX_READS):
            return None
        self._reads += 1
        try:
            with self._source.open(location) as file:
                head = file.read(_HEAD_BYTES)
        except FileNotFoundError:
            return None
        except OSError as error:
            return None if is_plain else _Unreadable(describe_os_error(error))
        if head.startswith(_TEXT_MODELS):
            return "holds a model as text"
        if is_text(head) and (self._known or not is_named):
            return None
        return None if is_plain else _judge_content(name, head)


def _alike(kinds: dict[str, Kind]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for name in kinds:
        groups.setdefault(_DIGITS.sub("0", name), []).append(name)
    return [groups[key] for key in sorted(groups)]


def _is_foreign(kinds: dict[str, Kind]) -> bool:
    """An environment, a cache, an archive or a data set that says what it is."""
    markers = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "dataset_info.json", "dataset_dict.json")
    return any(name in kinds for name in markers) or ("ckptflow.json" in kinds and "runs" in kinds)


def _is_named_like_a_save(name: str, setting: _Setting) -> bool:
    if hints.is_plain_file(name) or hints.says_data(name) or hints.says_side_file(name):
        return False
    return setting == "saves" or hints.says_save(name) or hints.has_model_suffix(name)


def _is_accounted_for(name: str, beside: dict[str, Kind], setting: _Setting) -> bool:
    """By its name or its neighbour's, a file is something other than a save."""
    if name.startswith(".") and not hints.says_save(name):
        return True
    stem = name.rpartition(".")[0] or name
    if name == "params.pkl" and "params.json" in beside:  # a Ray trial's settings
        return True
    if f"{stem}.idx" in beside or (name.endswith(".model") and f"{stem}.vocab" in beside):
        return True  # indexed tokens, and SentencePiece
    if hints.says_side_file(stem):
        return True
    return setting != "saves" and hints.says_data(stem)


def _judge_content(name: str, head: bytes) -> str | None:
    if not head or head.startswith(_PLAIN_MAGIC):
        return None
    if kind := next((kind for mark, kind in _MODEL_MAGIC.items() if head.startswith(mark)), None):
        return f"{kind}, which may hold a model"
    if hints.has_model_suffix(name):
        return "a Git LFS pointer to a model" if is_lfs_pointer(head) else "is named like a model"
    text = head.decode(errors="replace")
    is_binary = "\0" in text or text.count("\ufffd") > len(text) // 10
    return "binary content of an unknown kind" if is_binary else None
