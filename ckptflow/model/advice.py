"""What each kind of finding means, and what to do about it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptflow.model.command_lines import CommandLines, folder_for_a_copy, name_flag
from ckptflow.model.nodes import Node
from ckptflow.model.versions import Place


class Case(NamedTuple):
    """What advice is filled in with: a finding, and the run that it is about."""

    commands: CommandLines
    run: str
    folder: Place | None  # None if no folder is known to hold the run's saves
    kind: str
    origin: str = "history"
    name: str | None = None
    step: int | None = None
    earlier: str | None = None  # the archived version that had this name before
    can_resume: bool = True  # False if the run has no save to resume from
    is_named: bool = True  # False if `run` only describes the run
    node: Node | None = None  # that of `folder`, if each of several hosts has a share of a save


class Action(NamedTuple):
    purpose: str
    command: str


# It gives None where the case lacks what the command needs.
Proposal = Callable[[Case], Action | None]


class Advice(NamedTuple):
    title: str
    remedy: str
    proposals: Sequence[Proposal] = ()


def _on_the_run(purpose: str, verb: str, **flags: object) -> Proposal:
    return lambda case: Action(purpose, case.commands.line(verb, case.run, **flags))


def _in_the_folder(purpose: str, verb: str, **flags: object) -> Proposal:
    def propose(case: Case) -> Action | None:
        if case.folder is None:
            return None
        host, path = case.folder
        cannot_be_filled = "://" in path and case.kind == "source_absent"
        if verb == "resume" and (cannot_be_filled or not case.can_resume):
            return None
        name = name_flag(case.run) if case.is_named else None
        where = "" if "://" in path else f", on {host}"
        if case.node and verb == "check":  # it would call one host's share broken
            return None
        where += " and with its own number on each other host" if case.node else ""
        node = case.node and case.node.flag
        line = case.commands.line(verb, path, name=name, node=node, **flags)
        return Action(purpose + where, line)

    return propose


def _on_the_saves(purpose: str, verb: str) -> Proposal:
    def propose(case: Case) -> Action | None:
        which = {"checkpoint": case.name} if case.step is None else {"from_step": case.step}
        return Action(purpose, case.commands.line(verb, case.run, **which)) if case.name else None

    return propose


def _only_if_from(origin: str, proposal: Proposal) -> Proposal:
    return lambda case: proposal(case) if case.origin == origin else None


def _repair(case: Case) -> Action | None:
    return None if case.node else _in_the_folder("To repair it", "archive")(case)


def _say_it_counts_anew(case: Case) -> Action:
    line = case.commands.line("accept", case.run, checkpoint=case.name)
    return Action("If it did load the save, and counts its steps anew", line)


def _close(case: Case) -> Action:
    return Action("To close this finding", case.commands.line("ack", case.run, kind=case.kind))


def fetch_a_copy(commands: CommandLines, run: str, name: str, version: str) -> str:
    to = folder_for_a_copy(run, version)
    return commands.line("restore", run, checkpoint=name, version=version, copy=True, to=to)


def _fetch_the_earlier_version(case: Case) -> Action | None:
    if not (case.name and case.earlier):
        return None
    return Action("To fetch it", fetch_a_copy(case.commands, case.run, case.name, case.earlier))


_RESUME = _in_the_folder("To get the path to resume from", "resume")
_CHECK = _in_the_folder("To check the folder again", "check")
_WATCH = _in_the_folder("To archive each save as it appears", "watch")
_REJECT = _on_the_saves("To give up these saves", "reject")
_ACCEPT = _on_the_saves("If they are sound", "accept")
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
        "give up the saves from this one on, and resume.",
        [_REJECT, _RESUME],
    ),
    "bad_values": Advice(
        "The weights went bad",
        "Stop the job, mend the cause and start it again from the last good save.",
        [_RESUME, _ACCEPT],
    ),
    "suspect_values": Advice(
        "The values look odd",
        "The last good save stays. Give up these saves to resume from it, or accept them if this "
        "was intended.",
        [_REJECT, _ACCEPT],
    ),
    "loss_spike": Advice(
        "The loss jumped",
        "The last good save stays. If the loss does not come back, give up the saves from this "
        "one on, and resume. If it is the new normal, accept them.",
        [_REJECT, _RESUME, _ACCEPT],
    ),
    "overwritten": Advice(
        "A checkpoint was saved over",
        "Check that two jobs do not share this folder. An earlier version that was archived can "
        "still be restored.",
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
        "A likely checkpoint was not recognised",
        "If it is one, add its name to `patterns`. If not, add it to `exclude`.",
        [_in_the_folder("To list what is left out", "check", left_out=True)],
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
            lambda case: Action("To try the store", case.commands.line("doctor")),
            _in_the_folder("To upload now", "archive"),
        ],
    ),
    "source_absent": Advice(
        "The run's folder is gone",
        "If its disk is not mounted, mount it. Until the folder is back, only the archived saves "
        "count.",
        [
            _on_the_run("If it is gone for good", "finish", gone=True),
            _in_the_folder("To fill it from the archive", "resume"),
        ],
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
# Not a finding: no upload has failed, but none has stored these saves either.
NOT_SAFE = Advice(
    "Saves have no sound copy in the archive",
    "The next pass uploads them, unless their source has `archive = false`.",
    [_in_the_folder("To upload now", "archive")],
)


def advice_for(kind: str) -> Advice:
    return ADVICE.get(kind, _CUSTOM)


def actions_for(case: Case, advice: Advice | None = None) -> list[Action]:
    proposed = (propose(case) for propose in (advice or advice_for(case.kind)).proposals)
    actions = [action for action in proposed if action]
    if case.kind in _OF_THE_PAST or (advice is None and case.kind not in ADVICE):
        actions.append(_close(case))
    return actions


def remedy_in_full(case: Case) -> str:
    """With its commands, on one line."""
    case = case._replace(commands=replace(case.commands, in_backticks=True))
    actions = (f"{purpose}: `{command}`" for purpose, command in actions_for(case))
    return " ".join([advice_for(case.kind).remedy, "; ".join(actions)]).rstrip()
