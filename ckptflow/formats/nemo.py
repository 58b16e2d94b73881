"""NeMo: Lightning's files under names of its own, distributed folders, and `-unfinished` marks."""

from ckptflow.formats import dcp, lightning, megatron
from ckptflow.formats.base import Evidence, Format, Layout, Site, Verdict
from ckptflow.formats.folders import Folder
from ckptflow.formats.names import parse_name
from ckptflow.model.saves import Problem

NAME = "nemo"
_MARKER = "-unfinished"


def _is_nemo_name(name: str) -> bool:
    stem = name.removesuffix(".ckpt")
    return stem.endswith(("-last", "-EMA")) or ("=" in stem and "--" in stem)


def claim(site: Site) -> None:
    for name in sorted(site.free_files):
        if name.endswith(".nemo") or (name.endswith(".ckpt") and _is_nemo_name(name)):
            save = parse_name(name).as_save(name, NAME)
            is_export = name.endswith((".nemo", "-EMA.ckpt"))
            site.add(save._replace(resumable=False if is_export else None), {name: "weights"})


def apply_markers(site: Site) -> None:
    """A marker lies beside a checkpoint, of every rank, while it is being written or deleted."""
    markers = {n.removesuffix(_MARKER): n for n in site.free_files if n.endswith(_MARKER)}
    if not markers or site.folder.listed:
        return
    stems = [
        save.name.rpartition("/")[2]
        .removesuffix(".nemo")
        .removesuffix(".ckpt")
        .removesuffix("-EMA")
        for save in site.saves
    ]
    for stem in sorted(markers.keys() - stems):
        if parse_name(stem).step_kind != "unknown":  # killed before it wrote any data
            site.saves.append(parse_name(stem).as_save(stem, NAME))
            stems.append(stem)
    for index, stem in enumerate(stems):
        if stem in markers and (marker := site.folder.entry(markers[stem], "state")):
            save = site.saves[index]
            cause = f"{marker.path} marks it as being written or deleted"
            site.saves[index] = save._replace(
                problems=(*save.problems, Problem("truncated", cause)),
                changed_at=max(save.changed_at or 0, marker.mtime_ns / 1e9),
            )


def recognise(folder: Folder) -> Evidence:
    weights = folder.subfolders.get("weights")
    has_weights = weights and ("common.pt" in weights.files or dcp.is_dcp_folder(weights))
    if has_weights and ("context" in folder.subfolders or "=" in folder.name):
        return Evidence.TRAINING_STATE
    if ("=" in folder.name or _is_nemo_name(folder.name)) and "common.pt" in folder.files:
        return Evidence.CERTAIN
    return Evidence.NONE


def judge(layout: Layout) -> Verdict:
    folder = "weights/" if any(path.startswith("weights/") for path in layout.paths) else ""
    return megatron.judge_distributed(layout, folder)


FORMAT = Format(NAME, lightning.inspect, recognise, judge, claim)
