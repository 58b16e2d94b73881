"""Whatever a script saves with torch.save or safetensors: single files, or folders of them."""

import re

from ckptflow.formats import generic
from ckptflow.formats.base import Evidence, Format, Layout, Verdict
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.loose_files import is_data_name, likely_checkpoints
from ckptflow.formats.common.names import group_by, is_numbered_save_name, parse_name
from ckptflow.formats.common.numbered import shard_problems
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.common.roles import role_of
from ckptflow.formats.containers.any_file import check_file
from ckptflow.formats.containers.state_keys import facts_of_folder, read_facts
from ckptflow.model.checkpoints import Checkpoint, Pointer, Role

NAME = "torch"
_EXTENSIONS = (".pt", ".pth", ".pth.tar", ".pt.tar", ".safetensors")
_POINTER = "last_checkpoint"  # MMEngine's and Detectron2's
_COMPANIONS = ("optimizer", "scheduler")
_FILES_READ = 4  # of a folder, for its step and its optimizer


def claim(draft: RunDraft) -> None:
    for whole, names in group_by(likely_checkpoints(draft, _EXTENSIONS), _without_shard).items():
        save = parse_name(whole).as_save(names[0], NAME)
        roles: dict[str, Role] = {
            name: role if (role := role_of(name)) in _COMPANIONS else "weights" for name in names
        }
        draft.add(save._replace(problems=tuple(shard_problems(names))), roles)
    if draft.checkpoints and (target := draft.take_pointer_file(_POINTER)):
        draft.pointers.append(Pointer(_POINTER, target))


def _without_shard(name: str) -> str:
    """A shard's number is no step: `a-00001-of-00004.pt`, and Llama's `consolidated.01.pth`."""
    return re.sub(r"[-_]\d+-of-\d+|(?<=^consolidated)\.\d\d(?=\.)", "", name)


def recognise(folder: Folder) -> Evidence:
    # A folder called `best` may as well hold a history of its own.
    if not is_numbered_save_name(folder.name.removesuffix(".tmp")):
        return Evidence.NONE
    names = [
        name
        for part in (folder, *folder.subfolders.values())
        for name in part.files
        if role_of(name) in ("weights", "optimizer") and not is_data_name(name)
        if name not in generic.ARRAY_FILES
    ]
    if not any(role_of(name) == "weights" for name in names) and any(
        generic.role_of(name) == "weights" for name in folder.files if role_of(name) == "other"
    ):
        return Evidence.NONE  # the model is a pickle or a zip
    steps = {parsed.step for parsed in map(parse_name, names) if parsed.step_kind != "unknown"}
    return Evidence.WEIGHTS if names and len(steps) < 2 else Evidence.NONE


def check_layout(layout: Layout) -> Verdict:
    # A data loader's state is all that some trainers leave of a save that they rotate away.
    paths = tuple(path for path in layout.paths if path not in ("data.pt", "dataloader.pt"))
    return generic.check_layout(layout._replace(paths=paths), role_of)


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    weights = [path for path, file in reader.files.items() if file.role == "weights"]
    if save.is_folder:
        is_needed = len(weights) == 1 or save.step is None or save.resumable is None
        models = [check_file(reader, p, read_facts) for p in weights[:_FILES_READ] if is_needed]
        return facts_of_folder(reader, save, models).applied_to(save)
    facts = check_file(reader, save.name, read_facts)
    return facts.applied_to(save) if facts else save


FORMAT = Format(NAME, inspect, recognise, check_layout, claim, saved_in_parts=True)
