"""A host's unknown files fit no other's, so they are an ordinary run of their own."""

from dataclasses import replace

from ckptflow.archive.registry import Registry
from ckptflow.errors import Errors
from ckptflow.hosts.member import Member
from ckptflow.lineage.unknown_files import current_state
from ckptflow.model.versions import Version
from ckptflow.pipeline.archive import archive_at_exit
from ckptflow.pipeline.parse import load_run
from ckptflow.pipeline.results import RunResult
from ckptflow.pipeline.unknown_files import restore_unknown_files, say_unchecked
from ckptflow.runs.loading import load
from ckptflow.runs.reporting import record_restore
from ckptflow.runs.search import only_unknown
from ckptflow.runs.state import Run
from ckptflow.workdir.locking import FolderLock


def _run_of(member: Member) -> Run:
    run, folder = member.run, member.run.folder
    assert folder
    own = replace(folder, scan=only_unknown(run.scan), node=None, run_files=None, only_unknown=True)
    return Run.of(run.workspace, f"{run.name}.node-{member.node.number}", own)


def archive_own_files(member: Member) -> Errors:
    if not (run := _run_of(member)).scan.checkpoints:
        return ()
    member.register(run.name)
    return RunResult(run).through(load_run, archive_at_exit).errors


def restore_own_files(member: Member, registry: Registry, lock: FolderLock) -> Version | None:
    if not ((run := _run_of(member)).scan.checkpoints or run.name in registry.runs):
        return None
    state = load(run)
    if row := current_state(state.history, state.archive, state.disk, []):
        if row.id not in state.here:
            record_restore(state, restore_unknown_files(state, row, lock, lock.root))
        say_unchecked(state, row)
    return row
