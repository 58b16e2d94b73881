"""What the rest of ckptflow asks of a save's format. Nothing here reads or writes a file.

A save may come from a manifest, so its format may be unknown; it then gets the defaults.
"""

import posixpath
from collections.abc import Iterable, Mapping, Sequence

from ckptflow.formats.base import Format, TimedSave
from ckptflow.formats.common.roles import without_training_state
from ckptflow.formats.table import FORMATS, nested_in
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, FileEntry, PointerFile, StateFile

_UNKNOWN = Format("unknown", lambda reader, save: save)


def _format_of(save: Checkpoint) -> Format:
    return FORMATS.get(save.format, _UNKNOWN)


def weights_only(save: Checkpoint) -> tuple[FileEntry, ...]:
    """The files that are needed to load the model, though not to resume."""
    own = _format_of(save)
    if own.one_index or not any(file.role == "weights" for file in save.files):
        return save.files
    for entry in (own, *nested_in(own)):
        if entry.weights_only and (files := entry.weights_only(save)) is not None:
            return files
    return without_training_state(save.files)


def move_order(paths: Iterable[str], save: Checkpoint | None = None) -> list[str]:
    """The files of a save that is no folder, first the one by which a trainer would notice it."""
    indexes = tuple(suffix for entry in FORMATS.values() for suffix in entry.index_suffixes)
    written_last = save.written_last if save else None
    return sorted(paths, key=lambda path: (not path.endswith(indexes), path != written_last))


def is_saved_in_parts(save: Checkpoint) -> bool:
    """Whether saves of other series at the same step may belong with it."""
    return _format_of(save).saved_in_parts


def moves_on(save: Checkpoint, file: FileEntry) -> bool:
    """Whether it is the run's one optimizer file, which only the newest save on a disk has."""
    is_beside = not save.is_folder and file.role == "optimizer"
    return is_beside and _has_digit(save.name) and not _has_digit(file.path)


def _has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))


def ends_training(save: Checkpoint) -> bool:
    """By its name alone, which counts under any format: a user's pattern may have claimed it."""
    base = posixpath.basename(save.name).lower()
    return "final" in base or any(base.endswith(e.final_suffixes) for e in FORMATS.values())


def is_last_name(name: str) -> bool:
    """Whether it is a name that trainers keep for their newest save."""
    base = posixpath.basename(name).lower()
    return base.startswith(("last", "latest")) or base.removesuffix(".ckpt").endswith("last")


def is_needed_state_file(path: str) -> bool:
    """Whether a restore puts this archived state file back where it is absent."""
    return any(path.endswith(entry.needed_state_suffixes) for entry in FORMATS.values())


def pointer_path(save: Checkpoint) -> str | None:
    """The file that would tell a trainer to resume from this save."""
    rule = _format_of(save).pointer
    if rule is None or save.name == FINAL_MODEL:
        return None
    return posixpath.join(posixpath.dirname(save.name), rule.name)


def is_format_pointer(path: str) -> bool:
    """Whether some format keeps this file for saves of its own."""
    name = posixpath.basename(path)
    return name.endswith(".pt") or any(
        e.pointer and e.pointer.name == name for e in FORMATS.values()
    )


def pointer_files(
    save: Checkpoint,
    saved_at: float | None,
    beside: Sequence[TimedSave],
    archived: Mapping[str, StateFile],
    as_archived: bool,
) -> list[PointerFile]:
    """What to write, in this order, so that the pointer names `save`.

    `beside` are the complete saves on disk, and `archived` the files of the newest snapshot.
    `as_archived` says that the pointer's file is among those, and named this save.
    """
    rule, path = _format_of(save).pointer, pointer_path(save)
    if rule is None or path is None:
        return []
    if as_archived and rule.is_portable(archived[path].data):
        pointer = PointerFile(path, *archived[path])
    else:
        # Dated so that it does not pass for a decision against saves that came later.
        mtime_ns = archived[path].mtime_ns if as_archived else round((saved_at or 0) * 1e9)
        siblings = [(other, time) for other, time in beside if pointer_path(other) == path]
        pointer = PointerFile(path, rule.render(save, siblings), mtime_ns or None)
    return [pointer, *rule.companions(save, archived if as_archived else {})]
