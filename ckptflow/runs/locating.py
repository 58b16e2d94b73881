"""Which run a folder or a name stands for, and in which folder below it that run goes on.

`latest`, `resume` and `restore` differ only in what they know of: the disk, the archive, or both.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ckptflow.errors import TieError, UsageError
from ckptflow.formats import guessed
from ckptflow.formats.common.start_names import (
    is_hpc_name,
    is_named_like_a_start,
    shape_of,
    shapes_of,
)
from ckptflow.lineage.latest import rollback_targets, rolled_back_at
from ckptflow.lineage.subfolders import (
    Candidate,
    decided_for,
    goes_on,
    has_passed,
    in_order,
    is_a_side_folder,
    judged_together,
    may_pass_the_top,
    rolled_back,
    tie_among,
    why_separate,
)
from ckptflow.lineage.times import last_activity
from ckptflow.log import log
from ckptflow.model.checkpoints import FINAL_MODEL
from ckptflow.model.command_lines import CommandLines
from ckptflow.model.history import History
from ckptflow.model.versions import Group, Version, known_saves, sizes_and_mtimes
from ckptflow.rules.in_the_way import in_the_way
from ckptflow.rules.unread import may_have_blown_up
from ckptflow.runs.hyperparameters import archived_settings, settings_of
from ckptflow.scan.result import RunScan
from ckptflow.sources.uris import lies_in
from ckptflow.text import some

if TYPE_CHECKING:  # `latest` on a folder alone should not wait for the stores
    from ckptflow.runs.state import RunState


class Below(NamedTuple):
    path: str  # from the folder that was asked for
    run: str


class View(NamedTuple):
    """A run as one of its folders shows it."""

    folder: Below
    history: History
    group: Group  # what the command would give
    here: Collection[str] = ()
    state: "RunState | None" = None  # None if no archive knows the folder

    @property
    def is_here(self) -> bool:
        return bool(self.group) and self.group[0].id in self.here


class Located(NamedTuple):
    folder: Below
    views: Sequence[View]  # of its run; the one that has the choice comes first
    passed: Sequence[Below] = ()  # the folders in which a trainer would find another save
    later: Sequence[tuple[Candidate, View]] = ()  # the runs that were passed over


class Known(NamedTuple):
    """What a command knows of the folder or the name that it was given."""

    root: str
    own: str | None  # the run that goes by it
    below: Sequence[Below]
    scans: Mapping[str, RunScan]  # of the folders that hold something, by their paths
    look: Callable[[Below, bool], View]  # and whether the choice must have been read; cached
    commands: CommandLines
    is_one_job: bool = False  # as under `exec`, whose command may need one save's path
    needs_a_path: bool = True


def locate(known: Known) -> Located:
    """Raises if the runs there are separate experiments, or if they are tied."""
    paths: dict[str, list[str]] = {} if known.own is None else {known.own: [""]}
    for path, run in known.below:
        paths.setdefault(run, []).append(path)
    own = None if known.own is None else _within(known, known.own, paths.pop(known.own), sure=True)
    first = next(iter(own.views[0].group), None) if own and not own.folder.path else None
    if own:
        history = own.views[0].history
        paths = {run: each for run, each in paths.items() if not is_part_of(history, each[0])}
        paths = {run: each for run, each in paths.items() if not first or may_pass_the_top(each[0])}
        if not paths:
            return own
    found, runs = _read_from_the_newest(known, paths, own if own and own.folder.path else None)
    with_saves = [run for run in runs if known_saves(run.versions) or not run.versions]
    runs = with_saves if own or with_saves else runs
    if first:
        runs = [run for run in runs if has_passed(run, first) or not run.choice]
    has_saves = own and not own.folder.path and known_saves(own.views[0].history.versions)
    if own and not (any(run.choice for run in runs) if has_saves else runs):
        return own
    ordered = judged_together(in_order(_without_exports(runs)))
    chosen = _newest(known, ordered)
    later = ordered[ordered.index(chosen) :] if chosen.choice else ordered
    later = [run for run in later if run is not chosen and not is_a_side_folder(run.path)]
    later = later if len(ordered) == 1 or not why_separate(ordered) else []
    passed = [Below(run.path, run.run) for run in later if run.is_bad or not run.choice]
    if own and has_saves and "" in known.scans:
        is_preferred = any(is_hpc_name(save.name) for save in known.scans[""].checkpoints)
        passed += [own.folder] if is_preferred or not first else []
    located = found[chosen.run]
    return located._replace(
        passed=[*located.passed, *passed], later=[(run, found[run.run].views[0]) for run in later]
    )


def _within(known: Known, run: str, paths: Sequence[str], *, sure: bool) -> Located:
    """Among the folders of one run. Only those are loaded that may have something to add."""
    scans = {path: known.scans[path] for path in paths if path in known.scans}
    newest_first = sorted(
        scans, key=lambda p: -max(map(last_activity, scans[p].checkpoints), default=0)
    )
    first, *others = newest_first or paths[:1]
    views = [known.look(Below(first, run), sure)]
    held, targets = _saves_in(views[0].history), rollback_targets(views[0].history)
    for path in others:
        best = views[0]
        if not any(_may_add(row, best, targets) for row in held(scans[path])):
            continue
        view = known.look(Below(path, run), sure)
        if _is_better(view, best):
            views.insert(0, view)
            held = _saves_in(view.history)
        else:
            views.append(view)
    best = views[0]
    path = best.folder.path
    saved = best.group or [row for row in best.history.versions if row.is_unknown][-1:]
    if saved and saved[0].id not in best.here:
        path = _folder_of(saved[0], best.history, known, "" if run == known.own else path)

    def misleads(scan: RunScan) -> bool:
        rows = held(scan)[: len(scan.checkpoints)]
        ids = {row.id for row in rows if row}
        return None in rows or bool(in_the_way(best.history, best.group, ids))

    passed = [Below(each, run) for each, scan in scans.items() if each != path and misleads(scan)]
    return Located(Below(path, run), views, passed)


def other_places(known: Known, located: Located) -> list[tuple[Below, View]]:
    """The job's other runs, but for those that a later one continues."""
    paths: dict[str, list[str]] = {} if known.own is None else {known.own: [""]}
    for path, run in known.below:
        paths.setdefault(run, []).append(path)
    paths.pop(located.folder.run, None)
    found = {run: _within(known, run, each, sure=False) for run, each in paths.items()}
    found = {run: each for run, each in found.items() if each.views[0].history.versions}
    alike: dict[str, list[Candidate]] = {}
    for each in _without_parts([located, *found.values()]) if found else ():
        other = candidate(known, each.folder, each.views[0], with_settings=True)
        alike.setdefault(shape_of(other.path), []).append(other)
    kept = []
    for runs in map(in_order, alike.values()):
        is_located = any(run.run == located.folder.run for run in runs)
        kept += runs if why_separate(runs) else [] if is_located else runs[-1:]
    return [(found[run.run].folder, found[run.run].views[0]) for run in kept if run.run in found]


def _without_parts(runs: Sequence[Located]) -> list[Located]:
    above = {f"{each.folder.path}/".lstrip("/"): each.views[0].history for each in runs}

    def is_a_part(path: str) -> bool:
        tops = (top for top in above if path.startswith(top) and path)
        return any(is_part_of(above[top], path[len(top) :]) for top in tops)

    return [each for each in runs if not is_a_part(each.folder.path)]


def _is_firm(view: View) -> bool:
    """The save of a job that ignored its parent is given only for want of another."""
    return bool(view.group) and view.group[0].start not in view.history.ignored


def _may_add(row: Version | None, view: View, targets: Collection[str]) -> bool:
    """A folder cannot give what lies unarchived in another, nor what that was rolled back to."""
    if row is None or row.id in targets or not _is_firm(view):
        return True
    return row.sound and not row.restorable and row.turn > view.group[0].turn


def _is_better(view: View, other: View) -> bool:
    if (sent_back := _sent_back_in_turn(view)) != (other_sent_back := _sent_back_in_turn(other)):
        return sent_back > other_sent_back
    if not (view.is_here and other.is_here and _is_firm(other)):
        return view.is_here
    row = view.history.version(other.group[0].id)
    return row is not None and row.turn < view.group[0].turn


def _sent_back_in_turn(view: View) -> tuple[int, ...]:
    """A rollback that `restore` made in one of the job's folders holds for them all."""
    if not view.group or view.history.choice.why != "rollback":
        return ()
    starts = (s for s in view.history.starts if s.goes_back and s.parent)
    ids = {row.id for row in view.group}
    return max((s.order for s in starts if s.parent and s.parent.version in ids), default=())


def _saves_in(history: History) -> Callable[[RunScan], list[Version | None]]:
    """Tells the versions in a folder without reading it. Those that are set aside come last."""

    @cache
    def by_stamps() -> dict[tuple[object, ...], Version]:
        return {(v.name, *sizes_and_mtimes(v.checkpoint)): v for v in history.versions if v.on_disk}

    return lambda scan: [
        *(by_stamps().get((save.name, *sizes_and_mtimes(save))) for save in scan.checkpoints),
        *(history.version(each.version) for each in scan.whole_aside()),
    ]


def _folder_of(row: Version, history: History, known: Known, like: str) -> str:
    """The one that it was saved into, on whichever host. `like` is another folder of its run."""
    folders = [place.path for place, _ in reversed(row.presence)]

    def ending_like(path: str, other: str) -> str | None:
        end = "/".join(path.split("/")[-1 - other.count("/") :])
        return end if len(shapes_of([end, other])) == 1 else None

    if like:
        return next(filter(None, (ending_like(folder, like) for folder in folders)), like)
    tops = [known.root, *(start.place.path for start in history.starts if not start.is_inferred)]
    below = (
        f.removeprefix(f"{top}/")
        for top in tops
        for f in folders
        if top and f.startswith(f"{top}/")
    )
    path = next(filter(is_named_like_a_start, below), "")
    # What was given may be such a folder itself, or the name of one.
    return (
        ""
        if path and any(ending_like(each, path) for each in (known.root, known.own or ""))
        else path
    )


def _read_from_the_newest(
    known: Known, paths: Mapping[str, Sequence[str]], own: Located | None
) -> tuple[dict[str, Located], list[Candidate]]:
    """Until one has a save that needs no earlier one to be judged by."""
    found = {run: _within(known, run, each, sure=False) for run, each in paths.items()}
    found |= {own.folder.run: own} if own else {}
    runs = {
        each.folder.run: candidate(known, each.folder, each.views[0], with_settings=len(found) > 1)
        for each in _without_parts([*found.values()])
    }
    for run in (each.run for each in reversed(in_order([*runs.values()]))):
        if run in paths:
            found[run] = each = _within(known, run, paths[run], sure=True)
            read = candidate(known, each.folder, each.views[0], with_settings=False)
            runs[run] = read._replace(settings=runs[run].settings)
        group = found[run].views[0].group
        if group and not any(row.values and may_have_blown_up(row.values) for row in group):
            break
    return found, [*runs.values()]


def candidate(known: Known, folder: Below, view: View, *, with_settings: bool) -> Candidate:
    (path, run), history, settings = folder, view.history, None
    if with_settings and path in known.scans:
        settings = settings_of(known.scans[path].source, known.root, path)
    if with_settings and settings is None and view.state:
        settings = archived_settings(view.state.ledger, path)
    choice = next(iter(view.group), None)
    return Candidate(
        path, history.versions, run, choice, history.starts, settings, rolled_back_at(history)
    )


def is_part_of(above: History, path: str) -> bool:
    """A save without siblings, or one role's folder, was a run until the folder above took it."""
    names = (row.name for row in known_saves(above.versions) if row.archived_at)
    return any(lies_in(path, name) or lies_in(name, path) for name in names)


def _without_exports(runs: Sequence[Candidate]) -> Sequence[Candidate]:
    def is_export(run: Candidate) -> bool:
        return all(v.name == FINAL_MODEL and v.checkpoint.resumable is False for v in run.versions)

    trained = [run for run in runs if not (is_export(run) or is_a_side_folder(run.path))]
    known = [r for r in trained if {v.checkpoint.format for v in r.versions} != {guessed.NAME}]
    trained = known if any(row.can_resume for run in known for row in run.versions) else trained
    if not any(row.can_resume for run in trained for row in run.versions):
        return runs
    if aside := [run.path for run in runs if is_a_side_folder(run.path)]:
        log.info(f"Leaving {some(aside)} aside. To use that, name its folder.")
    return trained


def restarts_among(runs: Sequence[Candidate]) -> Sequence[Candidate]:
    """Those that are the attempts of one run. None if they are separate experiments."""
    ordered = judged_together(in_order(_without_exports(runs)))
    return () if len(ordered) > 1 and why_separate(ordered) else ordered


def _newest(known: Known, ordered: Sequence[Candidate]) -> Candidate:
    """The newest usable one, else the newest. Where the folders do not tell, a record may."""
    if len(ordered) == 1:
        return ordered[0]
    if sent_back := rolled_back(ordered):
        return sent_back
    tie, why = tie_among(ordered), why_separate(ordered)
    if (tie or why) and (decided := decided_for(ordered)):
        return decided
    if tie:
        raise _tie_error(known, tie)
    are_starts = all(is_named_like_a_start(run.path) for run in ordered)
    if why and known.is_one_job and not (are_starts and known.needs_a_path):
        return max(ordered, key=lambda run: (bool(run.choice), max(run.times, default=0)))
    if why:
        raise several_runs(known.root, [run.path for run in ordered], f": {why}")
    log.info(
        f"{some(run.path for run in ordered)} are taken for the attempts of one run. If they "
        "are separate experiments, name the folder of one."
    )
    chosen = next((run for run in reversed(ordered) if run.choice and not run.is_bad), ordered[-1])
    index = ordered.index(chosen)
    if later := [run.path for run in ordered[index + 1 :]]:
        log.warning(f"Passing over {some(later)}, where no save can be resumed.")
    for run in (each for each in ordered[index + 1 :] if each.is_bad):
        log.warning(f"The saves of {run.path} are bad: {run.saves[0].diagnosis.reason}")
    for run in ordered[:index]:
        if chosen.steps and not run.is_bad and max(run.steps, default=0) > max(chosen.steps):
            log.warning(f"Passing over {run.path}, which has a higher step but is older.")
    if index and ordered[index - 1].steps and not goes_on(ordered[index - 1], chosen):
        log.info(f"{chosen.path} does not go on from the steps of {ordered[index - 1].path}.")
    return chosen


def several_runs(root: str, paths: Sequence[str], why: str = "") -> UsageError:
    return UsageError(
        f"{root} holds {len(paths)} runs: {some(f'{root}/{path}' for path in paths)}. Name one of "
        f"them{why}. If each is a save of one run, set `patterns` in the config."
    )


def _tie_error(known: Known, tie: Sequence[Candidate]) -> TieError:
    def answer(run: Candidate) -> str:
        assert run.choice
        subject = known.scans[run.path].root if run.path in known.scans else run.run
        command = known.commands.line("rollback", subject, checkpoint=run.choice.name)
        return f"To go on from {run.path}/{run.choice.name}: {command}"

    return TieError(
        f"{known.root}: {tie[1].path} has the higher step, but {tie[0].path} the later time, and "
        "no start of either is on record. If they are separate experiments, name the folder of "
        "one.\n" + "\n".join(map(answer, tie))
    )
