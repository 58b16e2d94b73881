"""A trainer's own sign of unfinished work, beside a save or above it."""

import re

from ckptflow.formats import nemo
from ckptflow.formats.common import hints
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import UNFINISHED, final_name, parse_name
from ckptflow.model.checkpoints import Checkpoint, Problem
from ckptflow.scan.candidates import holds_a_run


def sign_of(folder: Folder) -> str | None:
    """Of a save that is not taken for one. In a run's folder, it would speak of the job."""
    if parse_name(final := final_name(folder.name)).step is None or hints.says_experiment(final):
        return None
    own_name = folder.name if final != folder.name else None
    sign = next(filter(hints.is_unfinished_sign, folder.files), own_name)
    return sign if sign and not holds_a_run(folder, by_logs=False) else None


def unfinished(save: Checkpoint, sign: str, at: float = 0) -> Checkpoint:
    problem = Problem("truncated", f"{sign} marks it as being written or deleted")
    changed_at = max(save.changed_at or 0, at) or None
    return save._replace(problems=(*save.problems, problem), changed_at=changed_at)


def apply_signs(draft: RunDraft) -> None:
    """One lies beside a save, of every rank, and has its name: `step=5-unfinished`."""
    ends = map(re.compile(rf"(.+)[-_.](?:{UNFINISHED})").fullmatch, draft.unclaimed_files)
    for stem, name in sorted((end[1], end[0]) for end in ends if end and not draft.folder.listed):
        is_marked = re.compile(rf"(?:.*/)?{re.escape(stem)}(?:(?:-EMA)?\.[a-z]+)?").fullmatch
        is_alone = not any(is_marked(save.name) for save in draft.checkpoints)
        if is_alone and name.endswith("-unfinished") and parse_name(stem).step_kind != "unknown":
            draft.checkpoints.append(parse_name(stem).as_save(stem, nemo.NAME))  # with no data yet
        if sign := draft.folder.entry(name, "state"):
            draft.checkpoints = [
                unfinished(save, name, sign.mtime_ns / 1e9) if is_marked(save.name) else save
                for save in draft.checkpoints
            ]
