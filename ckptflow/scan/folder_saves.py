"""Decides which sub-folders are checkpoints, and describes each from its names and sizes."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ckptflow.formats import custom
from ckptflow.formats.base import Evidence, Layout, Verdict
from ckptflow.formats.common import numbered
from ckptflow.formats.common.draft import RunDraft, size_problems
from ckptflow.formats.common.folders import Folder, describe_os_error
from ckptflow.formats.common.names import (
    Name,
    final_name,
    is_backup_name,
    is_numbered_save_name,
    is_save_name,
    parse_name,
)
from ckptflow.formats.common.roles import role_of
from ckptflow.formats.table import FORMATS
from ckptflow.model.saves import FINAL_MODEL, Problem, Role, Save
from ckptflow.scan.patterns import Pattern
from ckptflow.text import some

# Names that say what an empty or unreadable folder was to become.
_FORMAT_BY_NAME = (
    (r"checkpoint-\d+", "huggingface"),
    (r"global_step\d+", "deepspeed"),
    (r"iter_\d{7}", "megatron"),
    (r"step-\d+", "dcp"),
    (r".+\.ckpt", "lightning"),
)
_DATA_ROLES: tuple[Role, ...] = ("weights", "optimizer")
_RECOGNISERS = [(entry.name, entry.recognise) for entry in FORMATS.values() if entry.recognise]
_BYSTANDERS = (
    r"(?:\.git|\.cache|logs?|runs|wandb|tensorboard|lightning_logs)/.*"
    r"|[^/]*(?:\.log|\.out|\.err|\.jsonl|tfevents[^/]*)"
)


def recognise(folder: Folder) -> tuple[str | None, Evidence]:
    for name, recogniser in _RECOGNISERS:
        if evidence := recogniser(folder):
            return name, evidence
    return None, Evidence.NONE


def holds_checkpoints(folder: Folder) -> bool:
    """Such a folder is a run, whatever else it holds. A Trainer's DeepSpeed tag does not count."""
    return any(
        is_numbered_save_name(final_name(name)) and not name.startswith("global_step")
        for name in folder.subfolders
    )


def claim_folders(draft: RunDraft, patterns: Sequence[Pattern]) -> None:
    chosen: dict[str, tuple[str, Name]] = {}
    unrecognised, decorated = [], []
    for name, folder in draft.unclaimed_folders.items():
        final = final_name(name)
        format_name, evidence = recognise(folder)
        if patterns and (matched := next(filter(None, (p.parse(final) for p in patterns)), None)):
            chosen[name] = format_name or custom.NAME, matched
        elif folder.subfolders and holds_checkpoints(folder):
            continue
        elif format_name is None:
            unrecognised.append(name)
        elif is_save_name(final) or (final != name and evidence >= Evidence.TRAINING_STATE):
            chosen[name] = format_name, _parse(final, format_name)
        else:
            decorated.append((name, format_name, evidence))

    has_plain_names = any(is_numbered_save_name(name) for name in chosen)
    for name, format_name, evidence in decorated:
        final = final_name(name)
        parsed = _parse(final, format_name)
        # `step-100.backup` and `old-step-100` are somebody's copies, not the trainer's saves.
        is_copy = is_backup_name(final) or (has_plain_names and _contains_save_name(final))
        if is_copy and parsed.step is not None:
            del draft.unclaimed_folders[name]
        elif evidence is Evidence.CERTAIN or (
            evidence is Evidence.TRAINING_STATE and _is_numbered(final, parsed, format_name)
        ):
            chosen[name] = format_name, parsed

    formats = {parsed.series: format_name for format_name, parsed in chosen.values()}
    for name in unrecognised:
        if format_name := _format_by_context(draft.unclaimed_folders[name], formats):
            chosen[name] = format_name, _parse(final_name(name), format_name)

    for name, (format_name, parsed) in chosen.items():
        draft.saves.append(describe(draft.unclaimed_folders.pop(name), name, format_name, parsed))


def _parse(name: str, format_name: str) -> Name:
    # Accelerate numbers `checkpoint_N` by the count of its saves.
    is_step = name.startswith("checkpoint-") or format_name in ("orbax", "dcp", "megatron")
    return parse_name(name, "step" if is_step else "unknown")


def _contains_save_name(name: str) -> bool:
    return bool(re.search(r"(?:checkpoint|ckpt|step|iter|epoch)[-_=]?\d", name))


def _is_numbered(name: str, parsed: Name, format_name: str) -> bool:
    """`exp_3` with a Trainer's state in it is a run that was saved flat; Orbax takes any prefix."""
    if parsed.step is None:
        return False
    is_run_name = re.match(r"(?i)(?:run|exp|experiment|job|version|seed|fold|trial)[-_]?\d", name)
    return not is_run_name and (
        format_name != "huggingface" or name.isdecimal() or _contains_save_name(name)
    )


def _format_by_context(folder: Folder, formats: dict[str, str]) -> str | None:
    """A save that died early is known by its siblings, or by its name alone."""
    name = final_name(folder.name)
    if formats and (format_name := formats.get(parse_name(name).series)):
        is_hollow = not any(part.files for _, part in folder.descend())
        # A tree's runs can be numbered like its saves, and one may hold a history of files.
        if is_hollow or is_numbered_save_name(name) or not folder.subfolders:
            return format_name
    # PEFT begins with a model card, and a rank on another host writes only its random state.
    has_begun = all(n[0] == "." or n == "README.md" or role_of(n) != "other" for n in folder.files)
    if folder.error or (has_begun and not folder.subfolders):
        for pattern, format_name in _FORMAT_BY_NAME:
            if re.fullmatch(pattern, name):
                return format_name
    return "torch" if folder.error and is_numbered_save_name(name) else None


def describe(folder: Folder, name: str, format_name: str, parsed: Name) -> Save:
    parts = folder.descend()
    prefix = "" if name == FINAL_MODEL else f"{name}/"
    files = [
        entry
        for inner, part in parts
        for file in part.files
        if (entry := part.entry(file, role_of(inner + file), prefix + inner + file))
    ]
    if name == FINAL_MODEL:  # a run's root also holds what belongs to no checkpoint
        files = [file for file in files if not re.fullmatch(_BYSTANDERS, file.path)]
    files.sort()
    cut = len(prefix)
    paths = tuple([file.path[cut:] for file in files])
    verdict = _judge(format_name, Layout(parsed.series, paths, folder.listed))

    problems = _access_problems(parts, name)
    if not any(part.error for _, part in parts):
        problems += verdict.problems
    problems += size_problems(files)
    staging = final_name(name) != name
    if staging:
        cause = f"{name} is a temporary name; the trainer renames it once the save is whole"
        problems.insert(0, Problem("truncated", cause))
    # Only a save that is not whole can be waiting for more; this spares a call for the others.
    is_unsure = problems or format_name == custom.NAME
    times = (part.modified_at() for _, part in parts) if is_unsure else ()
    return Save(
        name,
        format_name,
        parsed.series,
        parsed.step,
        parsed.step_kind,
        rank=parsed.rank,
        listed=folder.listed,
        files=tuple(files),
        problems=tuple(problems),
        epoch=parsed.epoch,
        revision=parsed.revision,
        family=parsed.family,
        is_folder=True,
        staging=staging,
        changed_at=max(filter(None, times), default=None),
        resumable=verdict.resumable,
        world_size=verdict.world_size,
        metrics=parsed.metrics,
        written_last=prefix + verdict.written_last if verdict.written_last else None,
    )


def _access_problems(parts: list[tuple[str, Folder]], name: str) -> list[Problem]:
    problems = []
    for inner, part in parts:
        if part.error:
            problems.append(
                Problem("unreadable", f"{name}/{inner}: {describe_os_error(part.error)}")
            )
        if part.garbled:
            names = some([inner + garbled for garbled in part.garbled])
            problems.append(Problem("unreadable", f"{names}: the name is not UTF-8; rename it"))
        if part.links or part.specials:
            odd = sorted(inner + n for n in part.links + part.specials if role_of(n) != "other")
            if odd:
                cause = "a link or a special file, which is not followed; put the data in its place"
                problems.append(Problem("unreadable", f"{some(odd)}: {cause}"))
    return problems


@lru_cache(maxsize=64)
def _judge(format_name: str, layout: Layout) -> Verdict:
    if not layout.paths:
        return Verdict(
            [Problem("missing_file", "the folder is empty: the save did not get to write a file")]
        )
    entries = [
        FORMATS[format_name],
        *(e for e in FORMATS.values() if e.nests and e.name != format_name),
    ]
    verdicts = [entry.check_layout(layout) for entry in entries if entry.check_layout]
    sizes = [numbered.count_ranks(layout.paths), *(verdict.world_size for verdict in verdicts)]
    world_size = max(filter(None, sizes), default=None)
    problems = [problem for verdict in verdicts for problem in verdict.problems]
    problems += numbered.shard_problems(layout.paths)
    problems += numbered.rank_problems(layout.paths, world_size or 0)
    if FORMATS[format_name].nests and not any(role_of(p) in _DATA_ROLES for p in layout.paths):
        problems.append(Problem("missing_file", "the folder holds no weights"))
    last = verdicts[0].written_last if FORMATS[format_name].check_layout else None
    return Verdict(
        problems,
        next((verdict.resumable for verdict in verdicts if verdict.resumable is not None), None),
        world_size,
        last if last in layout.paths else None,
    )
