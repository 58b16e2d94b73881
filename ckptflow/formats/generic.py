"""Saves of no known trainer that are zips, pickles or zarr arrays: files, or folders of them."""

import math
import re
from collections.abc import Callable

from ckptflow.formats.base import Format, Layout, Verdict
from ckptflow.formats.common import hints, roles
from ckptflow.formats.common.content import HEAD_BYTES
from ckptflow.formats.common.damage import missing, require_size
from ckptflow.formats.common.decoding import as_count
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.loose_files import has_weight_marks
from ckptflow.formats.common.names import group_by, parse_name, without_digits
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.any_file import check_file
from ckptflow.formats.containers.state_keys import OPTIMIZER_KEY, Facts, facts_of_folder, read_facts
from ckptflow.formats.containers.zips import ZIP_MAGIC
from ckptflow.model.checkpoints import SAVES_MARKER, Checkpoint, Role

NAME = "generic"
ARRAY_FILES = (".zarray", "zarr.json")
_CHUNK = r"(?:.*/)?\d+(?:\.\d+)*"
_MODEL_MEMBER = (
    rb"(?i)/data\.pkl|(?:policy|model|weights|param|optim|actor)\w*\.(?:pth?|pkl|np|safe|bin|h5)"
)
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
    kinds = group_by(draft.unclaimed_files, without_digits)
    series = sorted(sorted(names) for kind, names in kinds.items() if _may_hold_a_model(kind))
    has_others = bool(draft.checkpoints)
    known = {_bare_series(save.series) for save in draft.checkpoints}
    owned = {parse_name(save.name).step for save in draft.checkpoints} if series else set()
    parts = [names for names in series if hints.says_training_state(names[0])]
    for name in _likely_saves(draft, [s for s in series if not hints.says_training_state(s[0])]):
        parsed = parse_name(name)
        # Beside a trainer's own saves, `final.zip` and `checkpoint-500.zip` are somebody's exports.
        is_export = has_others and (parsed.step is None or _bare_series(parsed.series) in known)
        if not (is_export or parsed.step in owned):
            draft.add(parsed.as_save(name, NAME), {name: "weights"})
    if not draft.checkpoints:  # a file such as `state_100.pkl` that accompanies nothing is the save
        for name in _likely_saves(draft, parts):
            draft.add(parse_name(name).as_save(name, NAME), {name: "weights"})


def _may_hold_a_model(name: str) -> bool:
    """Scripts also give torch.save a `.bin`, or a number and no suffix at all."""
    is_bare = name.endswith(".bin") or ("." not in name and name[-1].isdecimal())
    if name[0] == "." or is_bare or hints.is_container(name):
        return name[0] != "."
    return hints.has_an_unknown_suffix(name) and hints.says_save(name.removesuffix(".model"))


def _bare_series(series: str) -> str:
    return series.partition(".")[0]


def _likely_saves(draft: RunDraft, series: list[list[str]]) -> list[str]:
    """A series counts as a whole, so that a member which is cut short is not overlooked."""
    found, failures = [], 0
    for members in series:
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
    is_accessory = hints.says_training_state(re.sub("(?i)states?|trainer|meta", "", name))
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
    return is_numbered and hints.is_plain_save_name(stem) and bool(re.search("[^0-9a-f]", stem))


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


def check_layout(layout: Layout, role: Callable[[str], Role] = role_of) -> Verdict:
    found = set(map(role, layout.paths))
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
            facts[path] = check_file(reader, path, read_facts, strict=False)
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
