"""Takes the files that hold a credential out of a save, but none that a trainer may need."""

import posixpath
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from ckptflow.formats.common import hints
from ckptflow.formats.common.content import is_any_text
from ckptflow.formats.common.names import group_by, word_set, words_of
from ckptflow.formats.common.roles import role_of
from ckptflow.model.checkpoints import FINAL_MODEL, FileEntry
from ckptflow.scan.result import RunScan, ScanOptions
from ckptflow.scan.secrets import (
    bytes_to_search,
    holds_a_random_string,
    holds_a_secret,
    is_only_a_secret_name,
    is_secret_name,
)
from ckptflow.sources.base import FileSource
from ckptflow.text import decode_text

_MAX_SEARCHED = 200  # more side files in one folder are samples or chunks
# Names that no tensor has, unlike `key` and `secret`.
_PLAIN_NAME = (
    r"(?i)\.env.*|.*\.(?:pem|p12|pfx|jks|keystore|ppk|kdbx|gpg)|\.(?:ssh|aws|gnupg|kube|docker)"
    r"|(?:.*[-_.])?(?:credentials?|creds|cookies)(?:\.(?:db|sqlite|pkl|pickle|json))?"
)
# The configs that a save is loaded with.
_LOADED = (
    r"(?:(?:adapter|generation|tokenizer|scheduler|quantiz\w+|\w*processor|model|sentence_bert)_)?"
    r"config(?:_sentence_transformers)?\.json|(?:params|io|meta[\d_]*)\.json|model(?:_config)?\.yaml"
)
# A data loader's position can look like a token.
_RESUMED_WITH = word_set("state states progress index rng prng seed sampler dataloader")
# Any word may be a class's name.
_LABELS = word_set("label labels classes tags vocab vocabulary entities")
# Text whatever bytes got into it, and nothing is resumed from it.
_SCRIPT_OR_LOG = re.compile(r".*\.(?:(?:ba|z)?sh|sbatch|slurm|ps1|bat|py|ipynb|md|log|out|err)")


def without_secrets(scan: RunScan, options: ScanOptions) -> RunScan:
    saves, withheld = [], list[FileEntry]()
    for save in scan.checkpoints:
        others = (f for f in save.files if f.role in ("other", "config") and not save.listed)
        found: set[FileEntry] = set()
        for files in group_by(others, lambda file: posixpath.dirname(file.path)).values():
            reads = len(files) <= _MAX_SEARCHED
            is_secret = partial(is_withheld, scan.source, options, save.name, reads=reads)
            found |= {file for file in files if is_secret(file.path, scan.locate(file.path))}
        if found and len(found) < len(save.files):
            save = save._replace(files=tuple(f for f in save.files if f not in found))
            withheld += sorted(found)
        saves.append(save)
    return replace(scan, checkpoints=tuple(saves), withheld=tuple(withheld)) if withheld else scan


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
    is_locked_away = any(words_of(each) & {"secrets"} for each in folders)
    is_set_apart = is_locked_away or any(
        each.startswith(".") or re.fullmatch(_PLAIN_NAME, each) for each in folders
    )
    if path == save or not _may_go(path, name, is_set_apart):
        return False
    if any(fnmatchcase(location, each) for each in options.secrets_wanted):
        return False
    if any(re.fullmatch(_PLAIN_NAME, each) for each in (*folders, name)):
        return True
    is_plain = is_locked_away or is_only_a_secret_name(name)
    is_named, is_script = is_plain or is_secret_name(name), _SCRIPT_OR_LOG.fullmatch(name)
    # A run's own folder also holds what is no part of its save, such as pickled arguments.
    in_root = save == FINAL_MODEL
    is_data = name.replace(".", "").isdecimal() or (hints.is_container(name) and not in_root)
    if not is_named and (is_data or not reads):
        return False
    try:
        with source.open(location) as file:
            head = file.read(4096)
            if not ((is_text := bool(is_script) or is_any_text(head)) or in_root):
                return False
            head += file.read(bytes_to_search(name))
    except OSError:
        return is_named
    words = words_of(name)
    if is_plain and is_text:
        return True
    if words & _RESUMED_WITH and not is_script:
        return False
    if is_named and is_text and holds_a_random_string(decode_text(head, "replace")):
        return True
    return holds_a_secret(head, options.webhook, by_keys=bool(is_script or not words & _LABELS))


def _may_go(path: str, name: str, is_set_apart: bool) -> bool:
    """No config is loaded from a folder that `is_set_apart`, such as `.docker`."""
    role = role_of(path)
    is_config = role == "config" and name.endswith(("config.json", ".yaml"))
    return (role == "other" or is_config) and (is_set_apart or not re.fullmatch(_LOADED, name))
