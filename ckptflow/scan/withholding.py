"""Takes the files that hold a credential out of a save, but none that a trainer may need."""

import posixpath
import re
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from ckptflow.formats.common import hints
from ckptflow.formats.common.names import word_set, words_of
from ckptflow.formats.common.roles import role_of
from ckptflow.model.saves import FINAL_MODEL, FileEntry
from ckptflow.scan.result import RunScan, ScanOptions
from ckptflow.scan.secrets import bytes_to_search, holds_a_secret, is_secret_name
from ckptflow.sources.base import FileSource

_MAX_SEARCHED = 200  # more side files in one folder are samples or chunks
# Names that no tensor has, unlike `key` and `secret`.
_PLAIN_NAME = (
    r"(?i)\.env.*|.*\.(?:pem|p12|pfx|jks|keystore|ppk|kdbx|gpg)|\.(?:ssh|aws|gnupg|kube)"
    r"|(?:.*[-_.])?(?:credentials?|creds|cookies)(?:\.(?:db|sqlite|pkl|pickle|json))?"
)
# The configs that a save is loaded with.
_LOADED = (
    r"(?:(?:adapter|generation|tokenizer|scheduler|quantiz\w+|\w*processor|model|sentence_bert)_)?"
    r"config(?:_sentence_transformers)?\.json|(?:params|io|meta[\d_]*)\.json|model(?:_config)?\.yaml"
)
# A data loader's position can look like a token.
_RESUMED_WITH = word_set("state states progress index rng sampler dataloader")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def without_secrets(scan: RunScan, options: ScanOptions) -> RunScan:
    saves, withheld = [], list[FileEntry]()
    for save in scan.saves:
        files = () if save.listed else save.files
        others = [file for file in files if file.role in ("other", "config")]
        is_secret = partial(is_withheld, scan.source, options, save.name)
        crowds = Counter(posixpath.dirname(file.path) for file in others)
        found = {
            file
            for file in others
            if is_secret(
                file.path,
                scan.locate(file.path),
                reads=crowds[posixpath.dirname(file.path)] <= _MAX_SEARCHED,
            )
        }
        if found and len(found) < len(save.files):
            save = save._replace(files=tuple(f for f in save.files if f not in found))
            withheld += sorted(found)
        saves.append(save)
    return replace(scan, saves=tuple(saves), withheld=tuple(withheld)) if withheld else scan


def is_withheld(
    source: FileSource,
    options: ScanOptions,
    save: str,
    path: str,
    location: str,
    *,
    reads: bool = True,
) -> bool:
    """Whether a save's file, which has this `path` within the run, stays out of the archive."""
    *folders, name = path.removeprefix(f"{save}/").split("/")
    if path == save or not _may_go(path, name):
        return False
    if any(fnmatchcase(location, each) for each in options.secrets_wanted):
        return False
    if any(re.fullmatch(_PLAIN_NAME, each) for each in (*folders, name)):
        return True
    is_named = is_secret_name(name) or any(words_of(each) & {"secrets"} for each in folders)
    # A run's own folder also holds what is no part of its save, such as pickled arguments.
    in_root = save == FINAL_MODEL
    is_data = name.replace(".", "").isdecimal() or (hints.is_container(name) and not in_root)
    if not is_named and (is_data or not reads):
        return False
    try:
        with source.open(location) as file:
            head = file.read(4096)
            if _CONTROL.search(head) and not in_root:
                return False
            head += file.read(bytes_to_search(name))
    except OSError:
        return is_named
    if is_named and not _CONTROL.search(head) and not _may_be_a_seed_or_a_list(name, head):
        return True
    return words_of(name).isdisjoint(_RESUMED_WITH) and holds_a_secret(head, options.webhook)


def _may_go(path: str, name: str) -> bool:
    role = role_of(path)
    is_config = role == "config" and name.endswith(("config.json", ".yaml"))
    return (role == "other" or is_config) and not re.fullmatch(_LOADED, name)


def _may_be_a_seed_or_a_list(name: str, text: bytes) -> bool:
    """`rng.key` and `keys.json` are a trainer's, unless their content says otherwise."""
    is_ambiguous = words_of(name) & {"key", "keys", "token"} and not words_of(name) & {"api"}
    is_json = posixpath.splitext(name)[1] == ".json" and text.lstrip().startswith(b"[")
    return bool(is_ambiguous) and (is_json or not re.search(rb"[A-Za-z]", text) or "rng" in name)
