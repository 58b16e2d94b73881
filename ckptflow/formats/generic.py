"""Saves of no known trainer that are zips, pickles or zarr arrays: files, or folders of them."""

import math
import re
from typing import BinaryIO

from ckptflow.formats.base import Format, Layout, Verdict
from ckptflow.formats.common import hints, roles
from ckptflow.formats.common.content import HEAD_BYTES, is_pickle
from ckptflow.formats.common.damage import (
    DamageError,
    corrupt,
    missing,
    require_size,
    truncated,
)
from ckptflow.formats.common.decoding import as_count
from ckptflow.formats.common.draft import RunDraft, with_files
from ckptflow.formats.common.loose_files import has_weight_marks
from ckptflow.formats.common.names import parse_name, unlikeness, word_set, words_of
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.pickles import Outline
from ckptflow.formats.containers.state_keys import OPTIMIZER_KEY, Facts, facts_of_folder, read_facts
from ckptflow.formats.containers.torch_file import LEGACY_MAGIC, Content, read_legacy, read_zipped
from ckptflow.formats.containers.zips import ZIP_MAGIC, open_zip
from ckptflow.model.checkpoints import SAVES_MARKER, Checkpoint, Role

NAME = "generic"
ARRAY_FILES = (".zarray", "zarr.json")
_CHUNK = r"(?:.*/)?\d+(?:\.\d+)*"
_MODEL_MEMBER = (
    rb"(?i)/data\.pkl|(?:policy|model|weights|param|optim|actor)\w*\.(?:pth?|pkl|np|safe|bin|h5)"
)
_COMPANION_WORDS = word_set(
    "replay buffer vecnormalize normalize normalizer optimizer optim opt scheduler rng scaler "
    "state states trainer pdopt memory dataloader loader sampler rms"
)
_SIDE_SUFFIXES = (".json", ".yaml", ".yml", ".states", ".done", ".ok", ".complete")
_MAX_FAILED_SNIFFS = 8


def role_of(path: str) -> Role:
    role, name = roles.role_of(path), path.rpartition("/")[2]
    is_array = name in ARRAY_FILES or re.fullmatch(_CHUNK, path)
    if is_array or (role == "other" and hints.is_container(name) and not _is_side_file(name)):
        is_optimizer = re.search(OPTIMIZER_KEY, re.sub(r"[-_]?\d+", "", path)) or ".pdopt" in name
        return "optimizer" if is_optimizer else "weights"
    return role


def _is_side_file(name: str) -> bool:
    return name.startswith(".") or hints.says_side_file(name.partition(".")[0])


def claim(draft: RunDraft) -> None:
    if draft.folder.listed:
        return
    kinds = {name: re.sub(r"\d+", "0", name) for name in draft.unclaimed_files}
    possible = set(filter(_may_hold_a_model, set(kinds.values())))
    names = sorted(name for name, kind in kinds.items() if kind in possible)
    has_others = bool(draft.checkpoints)
    known = {_bare_series(save.series) for save in draft.checkpoints}
    owned = {parse_name(save.name).step for save in draft.checkpoints} if names else set()
    parts = [name for name in names if _is_companion(name)]
    for name in _likely_saves(draft, [n for n in names if not _is_companion(n)]):
        parsed = parse_name(name)
        # Beside a trainer's own saves, `final.zip` and `checkpoint-500.zip` are somebody's exports.
        if has_others and (parsed.step is None or _bare_series(parsed.series) in known):
            continue
        if parsed.step in owned:
            parts += [] if name.endswith(".zip") else [name]
        else:
            draft.add(parsed.as_save(name, NAME), {name: "weights"})
    if not draft.checkpoints:  # a file such as `state_100.pkl` that accompanies nothing is the save
        for name in _likely_saves(draft, parts):
            draft.add(parse_name(name).as_save(name, NAME), {name: "weights"})
    if any(not save.is_folder for save in draft.checkpoints):
        parts += sorted(name for name in draft.unclaimed_files if name.endswith(_SIDE_SUFFIXES))
        beside = set(filter(_may_accompany, set(kinds.values())))
        parts += sorted(n for n, kind in kinds.items() if kind in beside and parse_name(n).step)
        _add_companions(draft, [n for n in dict.fromkeys(parts) if n in draft.unclaimed_files])


def _may_hold_a_model(name: str) -> bool:
    """Scripts also give torch.save a `.bin`, or a number and no suffix at all."""
    is_bare = name.endswith(".bin") or ("." not in name and name[-1].isdecimal())
    if name[0] == "." or is_bare or hints.is_container(name):
        return name[0] != "."
    return hints.has_an_unknown_suffix(name) and hints.says_save(name.removesuffix(".model"))


def _may_accompany(name: str) -> bool:
    """Training state comes in any format: `rng_state_100.pt`, `replay_buffer_100.hdf5`."""
    is_whole = hints.has_an_unknown_suffix(name) or roles.role_of(name) != "other"
    return is_whole and _is_companion(name) and name[0] != "." and not hints.is_plain_file(name)


def _bare_series(series: str) -> str:
    return series.partition(".")[0]


def _is_companion(name: str) -> bool:
    return bool(words_of(name) & _COMPANION_WORDS)


def _likely_saves(draft: RunDraft, names: list[str]) -> list[str]:
    """A series counts as a whole, so that a member which is cut short is not overlooked."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\d+", "0", name), []).append(name)
    found, failures = [], 0
    for members in alike.values():
        if _is_something_else(draft, members[0]) and draft.named_file not in members:
            continue
        is_named = draft.named_file in members or _is_named_like_a_save(draft, members[0])
        if is_named or failures < _MAX_FAILED_SNIFFS:
            if any(_holds_a_model(draft, name, is_named) for name in members[:3]):
                found += members
            else:
                failures += not is_named
    return found


def _is_something_else(draft: RunDraft, name: str) -> bool:
    stem = name.rpartition(".")[0] or name
    is_settings = f"{stem}.json" in draft.folder.files and stem == "params"  # a Ray trial's
    is_accessory = words_of(name) & _COMPANION_WORDS - {"state", "states", "trainer"}
    return bool(is_settings or is_accessory or hints.says_data(stem) or _is_side_file(name))


def _is_named_like_a_save(draft: RunDraft, name: str) -> bool:
    stem, folder = name.rpartition(".")[0] or name, draft.folder.name
    if hints.says_data_folder(folder) and not hints.says_checkpoint(stem):
        return False
    is_numbered = parse_name(name).step is not None
    if name.endswith(hints.MODEL_ONLY_SUFFIXES):
        return True
    if hints.says_checkpoint(stem) or (is_numbered and hints.says_checkpoint(folder)):
        return True
    if hints.says_model(stem):
        return hints.says_save(stem)
    if stem.isdecimal():  # restored into a folder of another name
        return draft.folder.holds(SAVES_MARKER)
    # `step_100.pkl` is a save, while `rollout_step_100.pkl` may be anything.
    return is_numbered and hints.is_plain_save_name(stem)


def _holds_a_model(draft: RunDraft, name: str, is_named: bool) -> bool:
    head = draft.folder.peek(name, HEAD_BYTES)
    if not head.startswith(ZIP_MAGIC) or (is_named and ".npz" in name):
        return is_named and hints.is_container_content(name, head)
    tail = draft.folder.peek(name, -65536) or draft.folder.peek(name, 65536)
    if b"PK\x05\x06" not in tail:
        return is_named or hints.says_step(name)  # cut short, so its members are unknown
    if b"/data.pkl" in tail and not is_named:  # torch.save, which data sets use too
        return has_weight_marks(draft.folder, name)
    return bool(re.search(_MODEL_MEMBER, tail))


def _add_companions(draft: RunDraft, names: list[str]) -> None:
    """`replay_buffer_100.pkl` is a part of `model_100.zip`, or of the model most like it."""
    owners: dict[tuple[object, ...], list[int]] = {}

    def number_of(name: str) -> tuple[object, ...]:
        parsed = parse_name(name)
        return parsed.step, parsed.rank, parsed.step is None and hints.dates_in(name)

    for index, save in enumerate(draft.checkpoints if names else ()):
        if not save.is_folder and any(file.path == save.name for file in save.files):
            owners.setdefault(number_of(save.name), []).append(index)
    for name in names:
        indexes = owners.get(number_of(name), [])
        if len(indexes) > 1 and _is_companion(name) and parse_name(name).step is not None:
            indexes = [
                min(indexes, key=lambda index: unlikeness(draft.checkpoints[index].name, name))
            ]
        role = _role_beside(name, draft.checkpoints[indexes[0]].name) if len(indexes) == 1 else None
        if role and (entry := draft.folder.entry(name, role)):
            save = draft.checkpoints[indexes[0]]
            save = save._replace(resumable=True) if role == "optimizer" else save
            whole = with_files(save, [*save.files, entry], listed=False)
            draft.checkpoints[indexes[0]] = whole._replace(
                problems=tuple(dict.fromkeys(whole.problems))
            )
            draft.unclaimed_files.discard(name)


def _role_beside(name: str, owner: str) -> Role | None:
    """None if the file only happens to have the same number."""
    words = words_of(name.rpartition(".")[0])
    if words & {"eval", "stats", "results"}:
        return None
    if not name.endswith(_SIDE_SUFFIXES):
        is_optimizer = role_of(name) == "optimizer" or words_of(name) & {"optimizer", "optim"}
        return "optimizer" if is_optimizer else "state"
    if parse_name(name).step is None:
        return None
    if name.endswith((".json", ".states")) and words_of(name) & {"meta", "state", "states"}:
        return "state"
    return "other" if name.startswith(f"{owner.rpartition('.')[0]}.") else None


def check_layout(layout: Layout) -> Verdict:
    found = {role_of(path) for path in layout.paths}
    if "weights" not in found and not layout.listed:
        return Verdict([missing(["the weights"], "the folder holds no file with a model")])
    return Verdict(resumable="optimizer" in found or None)


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    facts = {}
    for path, file in reader.files.items():
        if path.rpartition("/")[2] in ARRAY_FILES:
            _check_array(reader, path)
        elif re.fullmatch(_CHUNK, path):
            continue
        elif (path == save.name or hints.is_container(path)) and file.role != "other":
            facts[path] = check_container(reader, path)
    for path in reader.files:
        if path not in reader.opened and re.fullmatch(_CHUNK, path):
            reader.check_access(path)
            reader.unchecked.add(path)
    if save.is_folder:
        if _is_committed(reader):
            reader.unchecked.clear()
        models = [each for path, each in facts.items() if reader.files[path].role == "weights"]
        return facts_of_folder(reader, save, models).applied_to(save)
    return (facts.get(save.name) or Facts()).applied_to(save)


def _is_committed(reader: Reader) -> bool:
    """A marker that was written after all the data vouches for what cannot be checked."""
    data = (f.mtime_ns for f in reader.files.values() if f.role in ("weights", "optimizer"))
    markers = (f.mtime_ns for p, f in reader.files.items() if "/" not in p and hints.is_marker(p))
    return max(markers, default=-1) >= max(data, default=0)


def check_container(reader: Reader, path: str) -> Facts | None:
    """Content of an unknown kind is left unchecked: many libraries share these suffixes."""

    def check(file: BinaryIO, size: int) -> Facts | None:
        head = file.read(HEAD_BYTES)
        file.seek(0)
        if head.startswith(ZIP_MAGIC):
            return _check_zip(file, deep=reader.deep)
        if is_pickle(head):
            try:
                if LEGACY_MAGIC in head[:20]:
                    return read_facts(read_legacy(file, size)[0])
                return read_facts(Content(Outline(file, size).value))
            except DamageError as error:
                # joblib puts raw arrays between the opcodes, so only the end can tell.
                if error.kind == "truncated" and not path.endswith(".joblib"):
                    raise
        elif not any(head) or (path.endswith((".zip", ".npz")) and not is_pickle(head)):
            raise corrupt(f"not a checkpoint of a known kind: it starts with {head[:8]!r}")
        file.seek(size - 1)
        if is_pickle(head) and LEGACY_MAGIC not in head[:20] and file.read(1) != b".":
            raise truncated("the pickle breaks off")
        reader.unchecked.add(path)
        return None

    return reader.read(path, check)


def _check_zip(file: BinaryIO, *, deep: bool) -> Facts:
    with open_zip(file, deep=deep) as archive:
        if content := read_zipped(archive):
            return read_facts(content)
        has_optimizer = any(re.search(OPTIMIZER_KEY, name) for name in archive.namelist())
        return Facts(resumable=has_optimizer or None)


def _check_array(reader: Reader, path: str) -> None:
    """Zarr records neither its chunks nor their sizes, but an uncompressed one has a known size."""
    array = reader.json_object(path) or {}
    reader.unchecked.add(path)
    shape, item = array.get("chunks"), re.fullmatch(r"[<>|][biufc](\d\d?)", str(array.get("dtype")))
    if not (item and isinstance(shape, list)) or array.get("compressor") or array.get("filters"):
        return
    expected = math.prod(as_count(length) or 0 for length in shape) * int(item[1])
    folder = path[: path.rfind("/") + 1]
    for chunk in reader.files if expected else ():
        if chunk.startswith(folder) and re.fullmatch(r"\d+(?:[./]\d+)*", chunk[len(folder) :]):
            reader.read(chunk, lambda _, size: require_size(size, expected, path))


FORMAT = Format(NAME, inspect, None, check_layout, claim, role_of=role_of, saved_in_parts=True)
