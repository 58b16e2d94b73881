"""NeMo: Lightning's files under names of its own, and distributed folders."""

from collections.abc import Iterable

from ckptflow.formats import dcp, lightning, megatron
from ckptflow.formats.base import Evidence, Format, Layout, Verdict
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import parse_name
from ckptflow.formats.common.reader import Reader
from ckptflow.model.checkpoints import Checkpoint

NAME = "nemo"


def _is_nemo_name(name: str) -> bool:
    stem = name.removesuffix(".ckpt")
    return stem.endswith(("-last", "-EMA")) or ("=" in stem and "--" in stem)


def claim(draft: RunDraft) -> None:
    for name in sorted(draft.unclaimed_files):
        if name.endswith(".nemo") or (name.endswith(".ckpt") and _is_nemo_name(name)):
            save = parse_name(name).as_save(name, NAME)
            is_export = name.endswith((".nemo", "-EMA.ckpt"))
            draft.add(save._replace(resumable=False if is_export else None), {name: "weights"})


def recognise(folder: Folder) -> Evidence:
    weights = folder.subfolders.get("weights")
    has_weights = weights and ("common.pt" in weights.files or dcp.is_dcp_folder(weights))
    if has_weights and ("context" in folder.subfolders or "=" in folder.name):
        return Evidence.TRAINING_STATE
    if ("=" in folder.name or _is_nemo_name(folder.name)) and (
        "common.pt" in folder.files
        or ("metadata.json" in folder.files and megatron.recognise(folder))
    ):
        return Evidence.CERTAIN
    return Evidence.NONE


def check_layout(layout: Layout) -> Verdict:
    return megatron.check_distributed(layout, _weights_folder(layout.paths))


def _weights_folder(paths: Iterable[str]) -> str:
    return "weights/" if any(path.startswith("weights/") for path in paths) else ""


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    if save.is_folder:
        megatron.check_common_state(reader, _weights_folder(reader.files))
    return lightning.inspect(reader, save)


FORMAT = Format(
    NAME,
    inspect,
    recognise,
    check_layout,
    claim,
    final_suffixes=(".nemo",),
    saved_in_parts=True,
)
