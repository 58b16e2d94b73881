"""Says on the log why a save that looks newer was not chosen, and what may hide one."""

import time
from collections.abc import Collection
from typing import TYPE_CHECKING

from ckptflow.log import log
from ckptflow.model.advice import Adviser
from ckptflow.model.command_lines import name_flag
from ckptflow.model.history import ArchiveView, History
from ckptflow.model.versions import Group, newest, newest_arrival
from ckptflow.rules.findings import rollback_finding
from ckptflow.rules.passed_over import ONLY_IN_THE_ARCHIVE, describe_passed_over, passed_over
from ckptflow.rules.unfinished import Sight
from ckptflow.scan.result import RunScan
from ckptflow.text import some

if TYPE_CHECKING:  # `latest` on a folder alone should not wait for the stores
    from ckptflow.runs.state import Run

_BEAR_ON_THE_CHOICE = ("two_writers", "resume_ignored")


def explain_choice(
    run: "Run | None",
    history: History,
    group: Group,
    here: Collection[str],
    *,
    fetches: bool,
    abandoned: Collection[str] = (),
) -> None:
    """`run` is None where no archive knows the folder. Nobody writes the saves in `abandoned`."""
    findings = [each for each in history.open_findings if each.kind in _BEAR_ON_THE_CHOICE]
    if history.choice.why == "rollback" and group == history.latest:
        own = (each for each in history.open_findings if each.kind == "rolled_back")
        own = (each for each in own if each.name == group[0].name)
        findings.append(next(own, None) or rollback_finding(group[0], "this folder"))
    for finding in findings:
        actions = Adviser(run.settings.commands, run.name).on(finding).actions if run else []
        advice = "".join(f". {purpose}: {command}" for purpose, command in actions)
        log.warning(f"{finding.kind}: {finding.message}{advice}")
    sight = Sight(run.workspace.now() if run else time.time(), here, abandoned)
    passed = passed_over(history, group, sight, fetches=fetches)
    for line in describe_passed_over(passed):
        log.warning(line)
    if run and not fetches and any(why == ONLY_IN_THE_ARCHIVE for _, why in passed):
        log.warning(f"To fetch it: {resume_command(run)}")
    if suspect := next((row for row in group if row.health == "suspect"), None):
        good = [v for v in history.versions if v.can_resume and v.counts_as_good]
        last = newest(v for v in good if v.turn < suspect.turn and (v.on_disk or v.stored))
        before = f" The last good save is {last.name}." if last else ""
        log.warning(f"{suspect.name} is suspect: {suspect.diagnosis.reason}.{before}")


def resume_command(run: "Run") -> str:
    return run.settings.commands.line("resume", run.scan.root, name=name_flag(run.name))


def warn_of_hidden_saves(
    history: History, scan: RunScan | None, archive: ArchiveView | None = None
) -> None:
    """Of these, not even the step is known."""
    causes = [problem.message for problem in scan.problems] if scan else []
    names = {row.name for row in history.versions}
    causes += [
        f"{path} points to {target}, which is no known save"
        for path, target in (scan.pointers if scan else ())
        if target not in names
    ]
    if archive:
        known, seen = {row.id for row in history.versions}, newest_arrival(history.versions)
        unread = (each for version, each in archive.damage.items() if version not in known)
        causes += [message for each in unread for _, message in each]
        causes += archive.unreadable.values()
        causes += [
            f"{each.place.path} on {each.place.host} had a save that never reached the archive"
            for each in archive.folders
            if each.seen > seen
        ]
    if causes:
        log.warning(f"A newer save may be hidden: {some(causes, 3)}")
