"""Takes a numbered series of like files or folders for saves, where no format has found any."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from ckptflow.formats import guessed
from ckptflow.formats.common import hints
from ckptflow.formats.common.content import HEAD_BYTES, TEXT_MODELS, is_text
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import Name, parse_name, words_of
from ckptflow.model.checkpoints import SAVES_MARKER
from ckptflow.scan.candidates import holds_a_run
from ckptflow.scan.folder_saves import describe

_DATA_SET = 200  # so many files are samples, unless they are named or spaced like saves
_MOST_SAVES = 5000
_TRAINING_NS = 10**8  # nothing trains between two files that are closer
_PIECE = r"(?i)\d-of-\d|(?<![a-z])(?:part|piece|block|layer|slot|table|proc(?:ess)?|host)[-_]?\d"


def count_names(census: Counter[str], prefix: str, draft: RunDraft) -> None:
    """A data set shows in its numbers, however it is spread over folders."""
    census.update(_keys(draft.unclaimed_files))
    folders = {f"{hints.kind_of(name)}/" for name in prefix.split("/")}
    census.update(dict.fromkeys(folders, len(draft.unclaimed_files)))


def _keys(names: Iterable[str]) -> list[str]:
    kinds = list(map(hints.kind_of, names))
    return [*kinds, *(f"*{_suffix(kind)}" for kind in kinds)]


def _suffix(name: str) -> str:
    return "".join(name.rpartition(".")[1:]) if "." in name else ""


def guess_saves(
    draft: RunDraft, census: Mapping[str, int], folders: Iterable[str], *, named_only: bool = False
) -> None:
    """Among its files and those `folders`. A series that shares steps with a likelier is a part."""
    folder, found = draft.folder, []
    alike = [*_alike(draft.unclaimed_files, census), *_alike(folders, {})]
    for series in (each for names in alike for each in _numbered(names)):
        first = next(iter(series))
        stem = first.removesuffix(_suffix(first)) if hints.suffix_of(first).isalpha() else first
        is_named = hints.says_save(stem)
        is_possible = (is_named or not named_only) and _may_be_saves(draft, series, census, stem)
        if is_possible and (is_named or len(series) > 1 or folder.holds(SAVES_MARKER)):
            newest = max(_mtime(draft, name) for name in series) if len(series) == 1 else 0
            is_part = hints.says_training_state(first)
            found.append(((not is_named, is_part, len(series) == 1, -newest, first), series))
    found.sort(key=lambda each: each[0])
    taken: set[int | None] = set()
    for rank, series in found:
        steps = {parsed.step for parsed in series.values()}
        if not taken or (rank[:3] == found[0][0][:3] and len(series) > 1 and not steps & taken):
            taken |= steps
            for name, parsed in series.items():
                if inner := draft.unclaimed_folders.pop(name, None):
                    draft.checkpoints.append(describe(inner, name, guessed.NAME, parsed))
                else:
                    draft.add(parsed.as_save(name, guessed.NAME), {name: "weights"})


def may_hold_a_series(draft: RunDraft, census: Mapping[str, int]) -> bool:
    """By names alone. What the census has ruled out stays so as it grows."""
    return bool(_alike(draft.unclaimed_files, census) or _alike(draft.unclaimed_folders, {}))


def _alike(names: Iterable[str], census: Mapping[str, int]) -> list[list[str]]:
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(hints.kind_of(name), []).append(name)
    return [
        sorted(members)
        for kind, members in alike.items()
        if "0" in kind and max(len(members), census.get(kind, 0)) < _MOST_SAVES
        if census.get(f"*{_suffix(kind)}", 0) < _MOST_SAVES or hints.says_save(kind)
        if not hints.is_no_state(kind)
    ]


def _numbered(names: list[str]) -> Iterable[dict[str, Name]]:
    """Where no word says which number is the step, it is the first that varies."""
    parsed = {name: parse_name(name) for name in names}
    if len({p.family or p.series for p in parsed.values()}) == 1 and (
        parsed[names[0]].step is not None or hints.dates_in(names[0])
    ):
        return [parsed]
    pieces = [re.split(r"([0-9]{1,18})", name) for name in names]
    places = [i for i, each in enumerate(zip(*pieces, strict=False)) if len(set(each)) > 1]
    found: dict[str, dict[str, Name]] = {}
    for name, own in zip(names, pieces, strict=True):
        at = places[0] if places else len(own) - 2
        if at % 2 and len(own) > 1:
            series = "".join([*own[:at], "{step}", *own[at + 1 :]])
            found.setdefault(series, {})[name] = Name(series, int(own[at]))
    return found.values()


def _may_be_saves(
    draft: RunDraft, series: dict[str, Name], census: Mapping[str, int], stem: str
) -> bool:
    folder, names, is_named = draft.folder, list(series), hints.says_save(stem)
    is_data = hints.says_data(stem) or hints.says_side_file(stem) or re.search(_PIECE, stem)
    if (is_data and not hints.says_step(stem)) or hints.says_experiment(stem):
        return False
    steps = sorted({parsed.step or 0 for parsed in series.values()})
    is_dense = steps[-1] - steps[0] < 2 * len(steps) - 1
    kind = hints.kind_of(names[0])
    is_folder = names[0] in draft.unclaimed_folders
    files = census.get(f"{kind}/" if is_folder else kind if is_named else f"*{_suffix(kind)}", 0)
    most = _DATA_SET * (5 if is_folder else 1) if is_dense and not is_named else _MOST_SAVES
    if max(files, len(names)) >= most:
        return False
    is_counted = hints.says_step(stem) or words_of(stem) & {"model", "checkpoint", "ckpt"}
    if is_dense and steps[0] < 2 and not is_counted:
        # Two slots that are saved into in turn, or the pieces of one state.
        times = [_mtime(draft, name) for name in names]
        if steps[-1] < 2 or max(times) - min(times) < _TRAINING_NS * (len(times) - 1):
            return False
    if not is_folder:
        return any(_may_be_state(folder, name, stem) for name in names[:3])
    inner = [draft.unclaimed_folders[name] for name in names[:3]]
    return not any(holds_a_run(each, by_logs=not is_named) for each in inner) and any(
        _may_be_state(part, name, name.partition(".")[0])
        for each in inner
        for _, part in each.descend()[:8]
        for name in sorted(part.files)[:8]
        if not (hints.is_no_state(name) or hints.says_data(name) or hints.says_side_file(name))
    )


def _may_be_state(folder: Folder, name: str, stem: str) -> bool:
    head = folder.peek(name, HEAD_BYTES)
    if is_text(head) or head.isdigit():
        return head.startswith(TEXT_MODELS) or (hints.says_model(stem) and hints.says_save(stem))
    return bool(head)


def _mtime(draft: RunDraft, name: str) -> int:
    if inner := draft.unclaimed_folders.get(name):
        return round((inner.modified_at() or 0) * 1e9)
    return entry.mtime_ns if (entry := draft.folder.entry(name, "other")) else 0
