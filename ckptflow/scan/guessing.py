"""Takes a numbered series of like files or folders for saves, where no format has found any."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from posixpath import splitext

from ckptflow.formats import guessed
from ckptflow.formats.common import hints
from ckptflow.formats.common.content import HEAD_BYTES, TEXT_MODELS, is_text
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import Name, group_by, parse_name, words_of
from ckptflow.formats.pointer_text import claim_pointers
from ckptflow.model.checkpoints import SAVES_MARKER
from ckptflow.scan.candidates import holds_a_run
from ckptflow.scan.companions import attach_files, attach_from_folders
from ckptflow.scan.folder_saves import describe
from ckptflow.scan.unfinished import apply_signs

_DATA_SET = 200  # so many files are samples, unless they are named or spaced like saves
_MOST_SAVES = 5000
_TRAINING_NS = 10**8  # nothing trains between two files that are closer
_OF_A_RUN = r"\.(?:log|out|ya?ml|toml)$|tfevents|(?:config|args)\.json$"
_PIECE = r"(?i)\d-of-\d|(?<![a-z])(?:part|piece|block|layer|slot|table|proc(?:ess)?|host)[-_]?\d"


class Guesses:
    """They come last: only the whole tree shows a data set, and a known run outranks them."""

    def __init__(self) -> None:
        self._census = Counter[str]()  # the files by kind, by suffix and by kind of folder above
        self._held: list[tuple[str, RunDraft]] = []
        self._runs: list[str] = []

    def holds_back(self, prefix: str, draft: RunDraft) -> bool:
        names = prefix.split("/")
        if draft.checkpoints and not any(map(hints.says_input, names)):
            self._runs.append(prefix)
        if draft.checkpoints or draft.folder.listed or any(map(hints.says_data_folder, names)):
            return False
        kinds = list(map(hints.kind_of, draft.unclaimed_files))
        self._census.update([*kinds, *(f"*{splitext(kind)[1]}" for kind in kinds)])
        self._census.update({f"{hints.kind_of(name)}/": len(kinds) for name in names})
        is_open = bool(self._alike(draft.unclaimed_files) or self._alike(draft.unclaimed_folders))
        self._held += [(prefix, draft)] if is_open else []
        return is_open

    def made(self) -> Iterator[tuple[str, RunDraft]]:
        """The drafts that were held back, but none within a folder that is now a save."""
        homes = set(map(_home, self._runs))
        around = {above for prefix in self._runs for above in _from_the_top(prefix)}
        taken: set[str] = set()
        for prefix, draft in self._held:
            if not taken.isdisjoint(way := _from_the_top(prefix)):
                continue
            # Near a known run, a folder without a log or a config rather holds that run's output.
            is_near = self._runs or (prefix and hints.says_result(draft.folder.name))
            is_own = any(re.search(_OF_A_RUN, name) for name in draft.folder.files)
            is_free = homes.isdisjoint(way) and prefix not in around
            if is_free and self.make(draft, any_name=is_own or not is_near):
                claim_pointers(draft)
                attach_files(draft)
                attach_from_folders(draft, lambda _: False)
                apply_signs(draft)
                taken |= {f"{prefix}{save.name}/" for save in draft.checkpoints}
                homes.add(prefix)
            yield prefix, draft

    def make(self, draft: RunDraft, *, any_name: bool = True) -> bool:
        """Whether it found any. A series that shares a likelier one's steps is a part."""
        found = []
        for names in (*self._alike(draft.unclaimed_files), *self._alike(draft.unclaimed_folders)):
            for series in _numbered(names):
                stem = re.sub(r"\.[A-Za-z][A-Za-z\d]*$", "", first := next(iter(series)))
                is_named, is_alone = hints.says_save(stem), len(series) == 1
                if not (any_name or (is_named and hints.says_model(stem))):
                    continue
                is_counted = is_named and re.search(r"\d(?![\da-z])", stem)  # unlike `w2v`
                has_company = is_counted or not is_alone or draft.folder.holds(SAVES_MARKER)
                if has_company and _may_be_saves(draft, series, self._census, stem):
                    rank = not is_named, hints.says_training_state(first), is_alone
                    found.append((rank, is_alone and -_mtime(draft, first), first, series))
        taken: set[int | None] = set()
        for rank, _, _, series in (found := sorted(found, key=lambda each: each[:3])):
            steps = {parsed.step for parsed in series.values()}
            if taken and (rank != found[0][0] or len(series) == 1 or steps & taken):
                continue
            taken |= steps
            for name, parsed in series.items():
                if inner := draft.unclaimed_folders.pop(name, None):
                    draft.checkpoints.append(describe(inner, name, guessed.NAME, parsed))
                else:
                    draft.add(parsed.as_save(name, guessed.NAME), {name: "weights"})
        return bool(draft.checkpoints)

    def _alike(self, names: Iterable[str]) -> list[list[str]]:
        return [
            sorted(members)
            for kind, members in group_by(names, hints.kind_of).items()
            if "0" in kind and max(len(members), self._census[kind]) < _MOST_SAVES
            if self._census[f"*{splitext(kind)[1]}"] < _MOST_SAVES or hints.says_save(kind)
            if not hints.is_no_state(kind)
        ]


def _from_the_top(prefix: str) -> list[str]:
    return ["", *(prefix[: slash.end()] for slash in re.finditer("/", prefix))]


def _home(prefix: str) -> str:
    above, slash, name = prefix[:-1].rpartition("/")
    return _home(above + slash) if hints.is_save_holder(name) else prefix


def _numbered(names: list[str]) -> Iterable[dict[str, Name]]:
    """Where no word says which number is the step, it is the first that varies."""
    parsed = {name: parse_name(name) for name in names}
    if len({p.family or p.series for p in parsed.values()}) == 1 and (
        parsed[names[0]].step is not None or hints.dates_in(names[0])
    ):
        return [parsed]
    pieces = [re.split(r"([0-9]{1,18})", name) for name in names]
    columns = [set(each) for each in zip(*pieces, strict=False)]
    at, *more = [i for i, each in enumerate(columns) if len(each) > 1] or [len(columns) - 2]
    if at < 0 or not all(i % 2 for i in (at, *more)):
        return []
    fields = {at: "{step}"}
    if len(columns[at]) == len(names):
        fields |= dict.fromkeys(more, "*")  # scores
    elif more and max(map(int, columns[more[0]])) > len(columns[more[0]]):  # else shards
        fields = {at: "{epoch}", more[0]: "{step}"} | dict.fromkeys(more[1:], "*")
    found: dict[str, dict[str, Name]] = {}
    for name, own in zip(names, pieces, strict=True):
        series = "".join(fields.get(i, piece) for i, piece in enumerate(own))
        numbers = {field: int(own[i]) for i, field in fields.items()}
        save = Name(series, numbers["{step}"], epoch=numbers.get("{epoch}"))
        found.setdefault(series, {})[name] = save
    return found.values()


def _may_be_saves(
    draft: RunDraft, series: dict[str, Name], census: Counter[str], stem: str
) -> bool:
    folder, names, is_named = draft.folder, list(series), hints.says_save(stem)
    is_data = hints.says_data(stem) or hints.says_side_file(stem) or re.search(_PIECE, stem)
    if (is_data and not hints.says_step(stem)) or hints.says_experiment(stem):
        return False
    steps = sorted({parsed.step or 0 for parsed in series.values()})
    is_dense = steps[-1] - steps[0] < 2 * len(steps) - 1
    kind = hints.kind_of(names[0])
    is_folder = names[0] in draft.unclaimed_folders
    files = census[f"{kind}/" if is_folder else kind if is_named else f"*{splitext(kind)[1]}"]
    most = _DATA_SET * (5 if is_folder else 1) if is_dense and not is_named else _MOST_SAVES
    if max(files, len(names)) >= (_MOST_SAVES if folder.holds(SAVES_MARKER) else most):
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
