"""Finds what may be training state although it is in no save: all but logs, data and the like."""

import posixpath
import re
from collections import Counter
from collections.abc import Container, Iterator
from typing import Literal, NamedTuple
from urllib.parse import unquote

from ckptflow.formats.common import hints
from ckptflow.formats.common.content import is_any_text
from ckptflow.formats.common.damage import MIB
from ckptflow.formats.common.folders import describe_os_error
from ckptflow.formats.common.names import (
    group_by,
    is_backup_name,
    without_digits,
    word_set,
    words_of,
)
from ckptflow.model.checkpoints import OWN_PREFIX, FileEntry
from ckptflow.scan.result import ScanOptions
from ckptflow.scan.run_files import DATA_SET_FILES, LOG_FOLDERS, matches, why_foreign, why_no_state
from ckptflow.scan.secrets import holds_a_secret, is_secret_name
from ckptflow.sources.base import FileSource, Kind, kind_at
from ckptflow.sources.uris import is_uri

ODD_KEY = "an object whose key no file could have, as with '//' or '..' in it"

# What the names of the folders above say that a file is.
_Setting = Literal["saves", "anything", "data"]
_SAMPLED = 8  # sibling folders in a row that hold only data speak for the rest
_HEAD_BYTES = 4096
_MAY_HOLD_ANYTHING = word_set("json txt xml yaml yml toml db db-wal sqlite sqlite3")
_LOG_WORDS = word_set("logs history results output out readme license requirements hostfile mlflow")
_PLAIN_MAGIC = (b"\x7fELF", b"\x89PNG", b"\xff\xd8\xff", b"%PDF", b"RIFF", b"PAR1", b"ARROW1")


class Stray(NamedTuple):
    """`file` has the role `state` if it looks like that, and `other` if it only may be."""

    location: str
    file: FileEntry | None = None
    why: str = ""  # without a file: why it cannot be archived

    @property
    def is_likely(self) -> bool:
        return self.file is None or self.file.role == "state"


class _Named(NamedTuple):
    """Nothing of it has been read yet."""

    location: str
    setting: _Setting
    why: str = ""


def strays_in(
    source: FileSource, top: str, options: ScanOptions, owned: Container[str] = ()
) -> list[Stray]:
    """Beside `owned` locations, no link is followed and no data set entered."""
    named, _ = _Search(source, top, options, owned).folder(top, "anything")
    return [stray for each in named if (stray := _examined(source, each, options))]


def possible_saves(
    source: FileSource, root: str, options: ScanOptions, *, but_files: bool = False
) -> list[tuple[str, str]]:
    """Paths within `root`, each with a reason. `but_files` leaves out what can be archived."""
    top = source.resolve(root)
    found = (each for each in strays_in(source, top, options) if each.is_likely)
    return sorted(
        (location[len(top) + 1 :] or ".", why or "a file of an unknown kind")
        for location, file, why in found
        if not (file and but_files)
    )


class _Search:
    def __init__(
        self, source: FileSource, top: str, options: ScanOptions, owned: Container[str]
    ) -> None:
        self._source, self._top, self._options, self._owned = source, top, options, owned
        self._entered = {top, *options.exclude}

    def folder(self, location: str, setting: _Setting) -> tuple[list[_Named], bool]:
        """And whether it holds data."""
        try:
            kinds = dict(self._source.list(location))
        except (FileNotFoundError, NotADirectoryError):
            return [], False
        except OSError as error:
            why = f"the folder {describe_os_error(error)}"
            return [_Named(location, setting, why)] * (setting != "data"), False
        if location != self._top and why_foreign(kinds):
            return [], False
        names = [name for name in sorted(kinds) if self._is_free(f"{location}/{name}")]
        files = [name for name in names if kinds[name] != "folder"]
        alike, crowds = group_by(files, without_digits), Counter[str]()
        for like in alike if setting != "saves" else ():
            crowds[_kind_of(like)] += len(alike[like])
        found = [
            each
            for like in alike
            if crowds[_kind_of(like)] < DATA_SET_FILES or _stands_out(like)
            for name in alike[like]
            for each in self._entry(f"{location}/{name}", kinds, setting)
        ]
        folders = [f"{location}/{name}" for name in names if kinds[name] == "folder"]
        below, has_data = self._folders(folders, setting)
        has_data |= setting == "data" or any(map(hints.is_media, alike))
        return [*found, *below], has_data or max(crowds.values(), default=0) >= DATA_SET_FILES

    def _is_free(self, location: str) -> bool:
        name = posixpath.basename(location)
        if location in self._owned or name.startswith((OWN_PREFIX, "._")):
            return False
        globs = [glob for top, glob in self._options.excluded if location.startswith(top)]
        names = location[len(self._top) + 1 :].split("/") if globs else []
        return not any(matches("/".join(names[index:]), globs) for index in range(len(names)))

    def _folders(self, locations: list[str], setting: _Setting) -> tuple[list[_Named], bool]:
        """So many like files that no word calls a save are data, however they are spread."""
        found, crowds, barren = list[_Named](), Counter[str](), Counter[str]()

        def is_data(each: _Named) -> bool:
            return each.setting != "saves" and crowds[_kind_of(each.location)] >= DATA_SET_FILES

        for location in locations:
            name = posixpath.basename(location)
            like = without_digits(name) if len(locations) < DATA_SET_FILES else ""
            if barren[like] < _SAMPLED or _stands_out(name):
                own, has_data = self._enter(location, setting)
                crowds.update(_kind_of(each.location) for each in own if each.setting != "saves")
                found += own
                is_barren = all(map(is_data, own)) and (has_data or bool(own))
                barren[like] = barren[like] + 1 if is_barren else 0
        kept = [e for e in found if not is_data(e) or _stands_out(posixpath.basename(e.location))]
        return kept, any(barren.values())

    def _enter(self, location: str, setting: _Setting) -> tuple[list[_Named], bool]:
        name, real = posixpath.basename(location), self._source.resolve(location)
        is_hidden_save = name.startswith(".") and hints.says_save(name) and "ipynb" not in name
        if hints.is_tool_folder(name) and not is_hidden_save:
            return [], False
        if real in self._entered or self._top.startswith(real.removesuffix("/") + "/"):
            return [], False
        if is_secret_name(name) or is_backup_name(name):
            return [], False
        if hints.says_checkpoint(name) or (setting != "data" and hints.says_save(name)):
            setting = "saves"
        elif name in LOG_FOLDERS or (setting != "saves" and hints.says_data_folder(name)):
            setting = "data"
        self._entered.add(real)
        return ([], True) if setting == "data" and self._owned else self.folder(location, setting)

    def _entry(self, location: str, beside: dict[str, Kind], setting: _Setting) -> Iterator[_Named]:
        name = posixpath.basename(location)
        if beside[name] == "file" and may_be_state(name, beside, setting):
            yield _Named(location, setting)
        elif beside[name] == "special" and is_uri(location) and _says_save(unquote(name)):
            yield _Named(location, setting, ODD_KEY)
        elif beside[name] == "link" and not (self._owned or hints.says_input(name)):
            kind = kind_at(self._source, location, follow=True)
            is_named = may_be_state(name, beside, setting) and _says_save(name)
            if kind is None and (is_named or (setting == "saves" and "." not in name)):
                yield _Named(location, setting, "a link that leads nowhere; is its disk mounted?")
            elif kind and not self._source.resolve(location).startswith(f"{self._top}/"):
                behind = self._enter(location, setting)[0] if kind == "folder" else []
                likely = (_examined(self._source, each, self._options) for each in behind)
                if any(each and each.is_likely for each in likely) or (is_named and kind == "file"):
                    yield _Named(location, setting, "a link, behind which nothing is archived")


def _kind_of(name: str) -> str:
    return without_digits(hints.suffix_of(posixpath.basename(name)))


def _stands_out(name: str) -> bool:
    """From a data set around it."""
    return hints.says_checkpoint(name) or (not re.search(r"\d", name) and hints.says_save(name))


def _says_save(path: str) -> bool:
    names = path.removesuffix(".model").split("/")[-2:]  # a tokenizer's suffix too
    return any(map(hints.says_save, names)) or hints.has_model_suffix(path)


def may_be_state(path: str, beside: Container[str] = (), setting: _Setting = "anything") -> bool:
    """By its name and its neighbours' alone."""
    name = posixpath.basename(path)
    stem, is_named = name.rpartition(".")[0] or name, hints.says_save(name.removesuffix(".model"))
    if why_no_state(name) or (setting == "data" and not is_named):
        return False
    is_kept = hints.is_unfinished_sign(name) or name.startswith((".zarr", ".zgroup", ".zattrs"))
    if name.startswith(".") and not (is_named or is_kept):
        return False
    if name == "params.pkl" and "params.json" in beside:  # a Ray trial's settings
        return False
    if f"{stem}.idx" in beside or (name.endswith(".model") and f"{stem}.vocab" in beside):
        return False  # indexed tokens, and SentencePiece
    is_data = setting != "saves" and hints.says_data(stem) and not hints.says_training_state(stem)
    if is_data or hints.says_side_file(stem):
        return False
    is_open = hints.suffix_of(name) in _MAY_HOLD_ANYTHING or not hints.is_plain_file(name)
    return is_open and not (words_of(stem) & _LOG_WORDS and not is_named)


def _examined(source: FileSource, named: _Named, options: ScanOptions) -> Stray | None:
    location, _, why = named
    if why:
        return Stray(location, None, why)
    name = posixpath.basename(location)
    try:
        _, size, mtime_ns, token = source.stat(location)
        with source.open(location) as file:
            head = file.read(_HEAD_BYTES)
            is_binary = bool(head) and not is_any_text(head)
            # As among run files. A token in a large binary file is no reason to lose a model.
            searched = head + file.read(MIB) if size <= MIB or not is_binary else b""
    except FileNotFoundError:
        return None
    except OSError as error:
        return (
            None if hints.is_plain_file(name) else Stray(location, None, describe_os_error(error))
        )
    is_named = hints.says_save(name.removesuffix(".model")) or hints.has_model_suffix(name)
    if head.startswith((*_PLAIN_MAGIC, b"#!")):
        return None
    if holds_a_secret(searched, options.webhook, by_keys=not hints.says_training_state(name)):
        return None
    is_likely = is_binary or (is_named and size > 0 and not name.startswith("params."))
    is_likely |= name.endswith(".json") and (size > _HEAD_BYTES or bool(re.search(r"\d", name)))
    is_likely &= is_named or not hints.says_result(name)
    return Stray(location, FileEntry("", "state" if is_likely else "other", size, mtime_ns, token))
