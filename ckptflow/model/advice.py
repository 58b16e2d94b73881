"""What each kind of finding means, and what to do about it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ckptflow.model.command_lines import CommandLines, folder_for_a_copy, name_flag
from ckptflow.model.findings import WORST_FIRST, Finding
from ckptflow.model.nodes import Node
from ckptflow.model.versions import Place


class Action(NamedTuple):
    purpose: str
    command: str


class Advised(NamedTuple):
    title: str
    remedy: str
    actions: Sequence[Action]


class Entry(NamedTuple):
    """A version, as far as advice goes by it."""

    series: str
    name: str
    version: str
    status: str
    health: str | None
    restorable: bool
    step: int | None = None


@dataclass(frozen=True)
class Adviser:
    """The advice on one run, for the terminal, the report, artifacts and alerts alike."""

    commands: CommandLines
    run: str
    folder: Place | None = None  # None if no folder is known to hold the run's saves
    node: Node | None = None  # that of `folder`, if each of several hosts has a share of a save
    findings: Sequence[Finding] = ()  # the open ones
    entries: Iterable[Entry] = ()  # each series oldest first; read only if a command needs them
    can_resume: bool = True
    is_named: bool = True  # False if `run` only describes the run
    _troubles: dict[str, Finding | None] = field(default_factory=dict, init=False, compare=False)

    def on(self, finding: Finding) -> Advised:
        title, remedy, proposals = advice_for(finding.kind)
        if finding.kind in _OF_THE_PAST or finding.kind not in ADVICE:
            proposals = [*proposals, _close]
        actions = (propose(self, finding) for propose in proposals)
        return Advised(title, remedy, list(dict.fromkeys(filter(None, actions))))

    def by_kind(self, *, not_safe: bool = False) -> dict[str, Advised]:
        """On the newest finding of each kind, the gravest kinds first."""
        ordered = sorted(self._newest.values(), key=lambda each: WORST_FIRST.get(each.severity, 1))
        advised = {finding.kind: self.on(finding) for finding in ordered}
        is_explained = any(f.kind in _WHY_NOT_SAFE or f.origin == "archive" for f in self.findings)
        if not_safe and not is_explained:
            upload = self.in_the_folder("To upload now", "archive")
            advised[NOT_SAFE] = Advised(*_NOT_SAFE_IN_WORDS, [upload] if upload else [])
        return advised

    def in_the_folder(self, purpose: str, verb: str, **flags: object) -> Action | None:
        if self.folder is None or (verb == "resume" and not self.can_resume):
            return None
        if self.node and verb == "check":  # it would call one host's share broken
            return None
        host, path = self.folder
        name = name_flag(self.run) if self.is_named else None
        where = "" if "://" in path else f", on {host}"
        where += " and with its own number on each other host" if self.node else ""
        line = self.commands.line(verb, path, name=name, node=self.node and self.node.flag, **flags)
        return Action(purpose + where, line)

    def trouble_since(self, finding: Finding) -> Finding | None:
        """The first of its kind since the last good save; None if the run has left them behind.

        It is the same for all findings of a kind, so no screen can advise another step.
        """
        if (kind := finding.kind) not in self._newest:
            return finding
        if kind not in self._troubles:
            own = {each.version: each for each in self.findings if each.kind == kind}
            self._troubles[kind] = _first_since_a_good_save(own, self._entries)
        return self._troubles[kind]

    def newest_like(self, finding: Finding) -> Finding:
        return self._newest.get(finding.kind, finding)

    def earlier_version(self, finding: Finding) -> str | None:
        """The last archived one that had the same name."""
        return self._earlier.get(finding.version)

    # Each is made once for all findings, since a long history may have one for each version.

    @cached_property
    def _newest(self) -> dict[str, Finding]:
        return {finding.kind: finding for finding in sorted(self.findings, key=_age)}

    @cached_property
    def _entries(self) -> list[Entry]:
        return list(self.entries)

    @cached_property
    def _earlier(self) -> dict[str | None, str | None]:
        earlier, by_name = dict[str | None, str | None](), dict[str, str]()
        for each in self._entries:
            earlier[each.version] = by_name.get(each.name)
            if each.restorable:
                by_name[each.name] = each.version
        return earlier


def _age(finding: Finding) -> tuple[float, int, str]:
    return finding.occurred_at or 0, finding.step or 0, finding.name or ""


def _first_since_a_good_save(
    findings: dict[str | None, Finding], entries: Sequence[Entry]
) -> Finding | None:
    """`findings` are by version. A `last.ckpt` alone does not tell when the trouble began."""
    at_the_tip, last_good = dict[str | None, list[Finding]](), dict[str | None, int]()
    for each in entries:
        if finding := findings.pop(each.version, None):
            at_the_tip.setdefault(each.series, []).append(finding)
        elif each.status == "complete" and each.health in ("good", None):
            at_the_tip.pop(each.series, None)
            last_good[each.series] = each.step or 0
    # Another series may have ended in trouble that the main one has long left behind.
    main = max(lengths := Counter(e.series for e in entries), key=lengths.__getitem__, default=None)
    since = [*findings.values(), *at_the_tip.pop(main, ())]
    others = (finding for own in at_the_tip.values() for finding in own)
    since += [f for f in others if f.step is None or f.step > last_good.get(main, -1)]
    return min(since, key=lambda f: (f.step is None, f.step, f.name or ""), default=None)


# It gives None where the run lacks what the command needs.
Proposal = Callable[[Adviser, Finding], Action | None]


class Advice(NamedTuple):
    title: str
    remedy: str
    proposals: Sequence[Proposal] = ()


def _on_the_run(purpose: str, verb: str, **flags: object) -> Proposal:
    return lambda run, _: Action(purpose, run.commands.line(verb, run.run, **flags))


def _in_the_folder(purpose: str, verb: str, **flags: object) -> Proposal:
    return lambda run, _: run.in_the_folder(purpose, verb, **flags)


def _from_there_on(run: Adviser, first: Finding, purpose: str, verb: str) -> Action | None:
    which = {"checkpoint": first.name} if first.step is None else {"from_step": first.step}
    return Action(purpose, run.commands.line(verb, run.run, **which)) if first.name else None


def _reject(run: Adviser, finding: Finding) -> Action | None:
    """Not if that would take good saves with them."""
    if (first := run.trouble_since(finding)) is None:
        return _close(run, finding)
    return _from_there_on(run, first, "To give up these saves", "reject")


def _accept(run: Adviser, finding: Finding) -> Action | None:
    first = run.trouble_since(finding) or run.newest_like(finding)
    return _from_there_on(run, first, "If they are sound", "accept")


def _only_if_from(origin: str, proposal: Proposal) -> Proposal:
    return lambda run, finding: proposal(run, finding) if finding.origin == origin else None


def _repair(run: Adviser, _: Finding) -> Action | None:
    return None if run.node else run.in_the_folder("To repair it", "archive")


def _say_it_counts_anew(run: Adviser, finding: Finding) -> Action:
    line = run.commands.line("accept", run.run, checkpoint=finding.name)
    return Action("If it did load the save, and counts its steps anew", line)


def _fill(run: Adviser, _: Finding) -> Action | None:
    is_a_bucket = run.folder and "://" in run.folder.path
    return None if is_a_bucket else run.in_the_folder("To fill it from the archive", "resume")


def _close(run: Adviser, finding: Finding) -> Action:
    return Action("To close this finding", run.commands.line("ack", run.run, kind=finding.kind))


def fetch_a_copy(commands: CommandLines, run: str, name: str, version: str) -> str:
    to = folder_for_a_copy(run, version)
    return commands.line("restore", run, checkpoint=name, version=version, copy=True, to=to)


def _fetch_the_earlier_version(run: Adviser, finding: Finding) -> Action | None:
    if not (finding.name and (earlier := run.earlier_version(finding))):
        return None
    return Action("To fetch it", fetch_a_copy(run.commands, run.run, finding.name, earlier))


_RESUME = _in_the_folder("To get the path to resume from", "resume")
_CHECK = _in_the_folder("To check the folder again", "check")
_WATCH = _in_the_folder("To archive each save as it appears", "watch")
_FINISH = _on_the_run("If the run is done", "finish")
_KEEP_UP = "Keep a watcher beside the job, or let the trainer keep more saves."
_DAMAGE = (
    "Resume from another save. A pass repairs an archived copy from a disk that has the whole save."
)
_AFTER_DAMAGE = (
    _only_if_from("disk", _RESUME),
    _only_if_from("disk", _close),
    _only_if_from("archive", _on_the_run("To check the other saves", "verify", deep=True)),
    _only_if_from("archive", _repair),
)

ADVICE = {
    "step_reset": Advice(
        "The step went back",
        "If this was no deliberate rollback, the job did not resume from its newest checkpoint.",
        [_RESUME],
    ),
    "timestamp_gap": Advice(
        "The run paused",
        "Look in the scheduler's and the job's logs for a crash, a preemption or a wait in the "
        "queue. With a `webhook` in the config, a run that stops saving is reported.",
    ),
    "timestamp_backwards": Advice(
        "The clock went back",
        "Check the clocks of the nodes and the file server. Durations near this save are off.",
    ),
    "cadence_change": Advice(
        "The pace changed for good",
        "If that was not intended, compare the hardware, batch size and data loading before and "
        "after this save.",
    ),
    "off_cadence": Advice(
        "A save came between the regular ones",
        "Usually a save on a signal or at the end of an epoch. Nothing to do if you expected it.",
    ),
    "size_change": Advice(
        "The size changed",
        "If the model, precision and sharding are the same, check that the optimizer state is "
        "still being saved.",
    ),
    "nonfinite_metric": Advice(
        "A metric is NaN or infinite",
        "In fp16 training a NaN `grad_norm` now and then is normal. If training has diverged, "
        "give up the saves since the last good one, and resume.",
        [_reject, _RESUME],
    ),
    "bad_values": Advice(
        "The weights went bad",
        "Stop the job, mend the cause, give up the bad saves and start it again. Where good "
        "saves have followed them, nothing has to be given up.",
        [_reject, _RESUME, _accept],
    ),
    "suspect_values": Advice(
        "The values look odd",
        "The last good save stays. Give up these saves to resume from it, or accept them if this "
        "was intended.",
        [_reject, _accept],
    ),
    "loss_spike": Advice(
        "The loss jumped",
        "The last good save stays. If the loss does not come back, give up the saves from this "
        "one on, and resume. If it is the new normal, accept them.",
        [_reject, _RESUME, _accept],
    ),
    "overwritten": Advice(
        "A checkpoint was saved over",
        "Unless the job went back to an earlier save, check that two jobs do not share this "
        "folder. An earlier version that was archived can still be restored.",
        [_fetch_the_earlier_version],
    ),
    "rolled_back": Advice(
        "The run is rolled back",
        "It resumes from this save, not from its newest, until a job started since has saved.",
        [_on_the_run("To undo that", "rollback", undo=True)],
    ),
    "resume_ignored": Advice(
        "The job ignored its save",
        "The run still resumes from the save that the job was given. Mend how the trainer is told "
        "where to resume, and start it again.",
        [_RESUME, _say_it_counts_anew],
    ),
    "run_replaced": Advice(
        "Another job took over this run's name",
        "The earlier job's last and best saves stay in the archive. Give each experiment its own "
        "name. A job is known to continue the run if its folder was prepared for that.",
        [_in_the_folder("To prepare it before each start", "resume")],
    ),
    "two_writers": Advice(
        "Two jobs save into this run",
        "Stop one of them or give it another name. Nothing expires until this finding is closed.",
        [_on_the_run("When only one is left", "finish")],
    ),
    "rank_lag": Advice(
        "Some ranks did not save",
        "Look at the logs and disks of those ranks. The latest checkpoint is the newest step that "
        "all ranks have.",
        [_RESUME],
    ),
    "unrecognised": Advice(
        "A likely checkpoint has a key that cannot be read",
        "Give the trainer its path without a final slash, and copy the object to a plain key.",
        [_in_the_folder("To check the folder again", "check")],
    ),
    "dangling_pointer": Advice(
        "A pointer file names a missing checkpoint",
        "The trainer's own resume will fail. Give it the path of a save that is there.",
        [_RESUME],
    ),
    "bad_state_file": Advice(
        "A state or pointer file is malformed",
        "The trainer may not find its checkpoints. Give it the path of the latest.",
        [_RESUME],
    ),
    "deleted_unarchived": Advice(
        "A checkpoint was deleted before it was archived",
        f"It cannot be recovered. {_KEEP_UP}",
        [_WATCH],
    ),
    "saves_missed": Advice(
        "Saves came and went unseen", f"They cannot be recovered. {_KEEP_UP}", [_WATCH]
    ),
    "disk_filling": Advice(
        "The disk is filling up",
        "Make room before a save is cut short.",
        [_in_the_folder("To see which archived saves could go", "prune", keep_last=2)],
    ),
    "metric_missing": Advice(
        "A policy's metric is missing",
        "Correct `metric` in the config, or give this run a source with a policy of its own.",
        [_on_the_run("To see the run's saves", "status")],
    ),
    "upload_failed": Advice(
        "Saves are not being archived",
        "Check the store, the credentials and the network. Each pass tries the uploads again.",
        [
            lambda run, _: Action("To try the store", run.commands.line("doctor")),
            _in_the_folder("To upload now", "archive"),
        ],
    ),
    "source_absent": Advice(
        "The run's folder is gone",
        "If its disk is not mounted, mount it. Until the folder is back, only the archived saves "
        "count.",
        [_on_the_run("If it is gone for good", "finish", gone=True), _fill],
    ),
    "name_taken": Advice(
        "Another folder already has this run's name",
        "If both are the same run, give that run's name with --name to continue its history. "
        "Else nothing is wrong.",
    ),
    "stalled": Advice(
        "The run stopped saving",
        "Check whether the job is alive, and restart it if not.",
        [_RESUME, _FINISH],
    ),
    "missing_file": Advice(
        "Files are missing",
        f"Look for a rank that died or a copy that stopped. {_DAMAGE}",
        _AFTER_DAMAGE,
    ),
    "truncated": Advice(
        "A file is cut short",
        f"Look for a full disk or a job killed while saving. {_DAMAGE}",
        _AFTER_DAMAGE,
    ),
    "corrupt": Advice(
        "A file is damaged", f"Check the storage that holds it. {_DAMAGE}", _AFTER_DAMAGE
    ),
    "lfs_pointer": Advice(
        "Git LFS pointers stand in for the data", "Run `git lfs pull` in that checkout.", [_CHECK]
    ),
    "unreadable": Advice(
        "A file cannot be read",
        "Check its permissions and its mount. Until then the checkpoint is not archived.",
        [_CHECK],
    ),
}
_CUSTOM = Advice(
    "One of your own expectations failed",
    "It comes from `expectations` in the configuration. Check the save, or adjust the rule.",
)
# No later save closes these, so a person does.
_OF_THE_PAST = (
    *("step_reset", "timestamp_gap", "timestamp_backwards", "cadence_change", "off_cadence"),
    *("size_change", "nonfinite_metric", "overwritten", "run_replaced", "name_taken"),
    *("deleted_unarchived", "saves_missed"),
)
# Stands for a kind where no upload has failed, but none has stored some saves either.
NOT_SAFE = "not_safe"
_NOT_SAFE_IN_WORDS = (
    "Saves have no sound copy in the archive",
    "The next pass uploads them, unless their source has `archive = false`.",
)
_WHY_NOT_SAFE = ("upload_failed", "source_absent")


def advice_for(kind: str) -> Advice:
    return ADVICE.get(kind, _CUSTOM)
