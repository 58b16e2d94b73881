"""Tells the folders of a sweep from the saves of one run, and says which reading was taken."""

import re
from collections.abc import Sequence
from itertools import pairwise

from ckptflow.formats import huggingface
from ckptflow.formats.common import hints
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.pointer_text import is_pointed_at
from ckptflow.model.checkpoints import SAVES_MARKER, Checkpoint
from ckptflow.scan.candidates import (
    COMPARED,
    described,
    holds_a_run,
    parse_candidate,
    series_of,
    written_at,
)
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import RunScan
from ckptflow.text import some

_SETTINGS = (
    r"(?:(?:run|train|training|exp)_)?"
    r"(?:config|cfg|conf|args|flags|hparams|hyperparam(?:eter)?s|params|opts?|options|settings)"
    r"\.(?:json|ya?ml|toml|txt|gin|ini)"
)
# What a save's own settings file says of that save.
_PROGRESS = (
    rb"(?i)(?<!\w)(?:(?:global_|current_|start_)?(?:step|epoch|iter(?:ation)?)"
    rb"|time(?:stamp)?|date|resume\w*|load_path)[\"']?\s*[:=][^,\n]*"
)


def why_a_sweep(draft: RunDraft, saves: list[Checkpoint]) -> str | None:
    if draft.folder.source is None:
        return "a listing shows no more than their names"
    if draft.folder.holds(SAVES_MARKER) or is_pointed_at(draft, [save.name for save in saves]):
        return None
    if name := other_settings(draft, saves):
        return f"their {name} files differ"
    saves, read = _newest(saves), _read_newest(draft, saves)
    steps = [save.step for save in read if save.step is not None]
    if len(steps) > 1:
        rising = sum(a < b for a, b in pairwise(steps))
        return None if 3 * rising >= 2 * (len(steps) - 1) else "the steps inside do not rise"
    if len(saves) > 1 and all(save.resumable is False for save in read):
        is_counted = all(save.step and save.step % 10 == 0 for save in saves)
        is_stamped = all(s.step is None and s.format != huggingface.NAME for s in saves)
        if not (is_counted or is_stamped):
            return "each holds a finished model and no step"
    return None


def are_named_by_their_steps(draft: RunDraft, names: Sequence[str]) -> bool:
    """That outweighs a log that each of them holds."""
    folders = draft.unclaimed_folders
    if draft.folder.listed or not all(parse_candidate(name).step for name in names):
        return False
    if any(holds_a_run(folders[name], by_logs=False) for name in names):
        return False
    newest = sorted(names, key=lambda name: parse_candidate(name).step or 0)[-3:-1] or names
    read = _read_newest(draft, [described(folders[name]) for name in newest])
    return all(
        (save.step, save.step_kind) == (parse_candidate(save.name).step, "step") for save in read
    )


def other_settings(draft: RunDraft, saves: Sequence[Checkpoint]) -> str | None:
    """The file of settings in which they differ."""
    folders = [draft.unclaimed_folders[save.name] for save in _newest(saves)]
    for name in (name for name in folders[-1].files if re.fullmatch(_SETTINGS, name)):
        texts = (folder.peek(name, 65536) for folder in folders if name in folder.files)
        if len({re.sub(_PROGRESS, b"", text) for text in texts}) > 1:
            return name
    return None


def with_steps(draft: RunDraft, saves: Sequence[Checkpoint]) -> list[Checkpoint]:
    """The newest ones in the order of their times, with the steps of their files or names."""
    named = {save.name: save.step for save in saves if hints.says_step(save.name)}
    named |= {s.name: s.step for s in saves if hints.says_checkpoint(s.name)}
    read = _read_newest(draft, [save._replace(step=None) for save in saves])
    return [save._replace(step=save.step or named.get(save.name)) for save in read]


def _read_newest(draft: RunDraft, saves: Sequence[Checkpoint]) -> list[Checkpoint]:
    """With the steps that their files hold, and not those of their names."""
    source, root = draft.folder.source, draft.folder.location
    assert source
    scan = RunScan(name="", source=source, root=root, origin=root)
    return [inspect(scan, save._replace(step=None)) for save in _newest(saves)]


def _newest(saves: Sequence[Checkpoint]) -> list[Checkpoint]:
    return sorted(saves, key=lambda save: (save.step or 0, written_at(save), save.name))[-COMPARED:]


def note_a_sweep(draft: RunDraft, names: Sequence[str], why: str) -> None:
    series = re.sub(r"\{(?!step|epoch)\w+\}", "*", series_of(names[0]) or "")
    series = series if len(set(map(series_of, names))) == 1 else ""
    remedy = f"create the empty file {draft.folder.location}/{SAVES_MARKER}"
    if series.strip("*"):
        remedy = f"set patterns = [{series!r}] in the config"
    draft.notes.append(
        f"{some(names, 3)} are taken for separate runs, since {why}. If they are the saves of one "
        f"run, {remedy}"
    )


def note_one_run(draft: RunDraft, names: Sequence[str]) -> None:
    if len(names) > 1:
        draft.notes.append(
            f"{some(names, 3)} are taken for the saves of one run, since they hold the same kinds "
            f"of files. If they are separate experiments, give '{draft.folder.location}/*' as the "
            "source"
        )
