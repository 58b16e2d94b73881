"""A watcher's work on one host of several."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from ckptflow.commands.finish import finish
from ckptflow.commands.monitor import monitor
from ckptflow.commands.nodes import one_folder, reasons_for_alarm
from ckptflow.errors import CkptflowError, collecting
from ckptflow.hosts.member import Member, member_at, require_name, sender_at
from ckptflow.hosts.pruning import prune_shares
from ckptflow.hosts.sending import send_shares
from ckptflow.log import log
from ckptflow.notify.outbox import Outbox
from ckptflow.pipeline.results import RunResult
from ckptflow.pipeline.retain import Policies, retain_run
from ckptflow.rules.finishing import stopped_short, why_unfinished
from ckptflow.runs.loading import load
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.text import human_size, some
from ckptflow.watching.children import Failure
from ckptflow.watching.work import Done, Work, tell

_LOOK_AGAIN = 60.0  # seconds, while the first host awaits others


@dataclass(frozen=True)
class NodeWork(Work):
    """Each host sends and prunes its own shares. The first also looks after the run."""

    def __post_init__(self) -> None:
        one_folder(self.sources)
        require_name(self.name)

    def _member(self) -> Member:
        assert self.node
        return member_at(self.workspace(), self.sources[0], self.name, self.node)

    def _sender(self, workspace: Workspace) -> Member:
        assert self.node
        return sender_at(workspace, self.sources[0], self.name, self.node)

    def _states_of(self, runs: Collection[str]) -> list[RunState]:
        return [load(self._member().run)]

    def send_newest(self, origins: Collection[str], *, has_company: bool = False) -> Done:
        return _send(self._sender(self.workspace()), newest=True)

    def send_backlog(self, origins: Collection[str]) -> Done:
        workspace = self.workspace(must_give_way=self.is_newest_in_flight)
        return _send(self._sender(workspace), newest=False)

    def run_hooks(self, origins: Collection[str]) -> Done:
        run = self._member().run
        return Done(again=set() if Outbox(run.workspace).hand_over(load(run)) else set(origins))

    def review(self, origins: Collection[str]) -> Done:
        member, errors, done = self._member(), list[CkptflowError](), Done()
        run, settings = member.run, member.run.settings
        if member.node.number == 0:
            member.report(load(run), member.host())
            result = monitor(run.workspace, validate=self.validate, only=run.name)
            errors += result.errors
            for each in result.runs:
                tell(each)
                done.due_at = each.last_pass.due_at if each.last_pass else None
            expire = settings.expire if settings.expire and settings.expire.has_rules else None
            if (expire or settings.slim) and result.runs and not errors:
                retain = partial(retain_run, policies=Policies(None, expire, settings.slim))
                errors += RunResult(run).through(retain).errors
            if member.parts.slots():  # the last part may come from any host
                done.due_at = run.workspace.now() + _LOOK_AGAIN
        if settings.prune and settings.prune.has_rules:
            with collecting(errors, run.name):
                decisions, failed = prune_shares(member, settings.prune, apply=True)
                errors += failed
                if pruned := [each.version.name for each in decisions if not each.keep]:
                    log.info(f"{run.name}: pruned {some(pruned, 4)}.")
        done.failures, done.again = list(map(Failure.of, errors)), set(origins if errors else ())
        return done

    def mark_as_finished(self, origins: Collection[str]) -> Done:
        member = self._member()
        history = load(member.run).history
        is_due = history.versions and why_unfinished(history) and not stopped_short(history)
        if is_due and member.node.number == 0:
            finish(member.run.workspace, member.run.name)
        return Done()


def _send(member: Member, *, newest: bool) -> Done:
    origin, run = {member.folder.scan.origin}, member.run
    if run.settings.on_archived:
        Outbox(run.workspace).begin(load(run))
    sent = send_shares(member, lambda is_newest: is_newest == newest)
    if sent.stored:
        size = human_size(sum(sent.stored.values()))
        log.info(
            f"{run.name}: archived the part of {some(sent.stored, 4)} on {member.node} ({size})."
        )
    if sent.completed:
        log.info(f"{run.name}: all parts of {some(sent.completed, 4)} have arrived.")
    unsafe = list(map(Failure.of, reasons_for_alarm(sent, member.node)))
    return Done(
        stored=origin if sent.stored or sent.completed else set(),
        backlog=origin if sent.unsent.keys() - {sent.newest} else set(),
        # A file can be closed without a change that would draw another look.
        again=origin if sent.errors or (newest and sent.may_settle) else set(),
        failures=list(map(Failure.of, sent.errors)),
        unsafe=dict.fromkeys(origin, unsafe),
    )
