"""Forked processes that take the steps of small new runs, for which Python is what takes the time.

The pass stays in charge. It sends a run's result to a helper, and gets it back a stage further.
To the archive, each helper is one more process with its own locks and claims.
"""

import copyreg
import io
import pickle
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any, Self

from ckptflow.commands.steps import SMALL_RUN, Steps, in_lanes
from ckptflow.errors import AccessDeniedError, CkptflowError
from ckptflow.model.shelved import MANY_FILES, Shelved
from ckptflow.pipeline.backlog import backlog_size
from ckptflow.pipeline.parse import is_unread, load_run
from ckptflow.pipeline.results import PassResult, RunResult, Stage
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.locations import LOCAL
from ckptflow.sources.processes import has_one_thread
from ckptflow.transfer.cores import usable_cores
from ckptflow.watching.children import Child

_FEWEST_RUNS = 16  # a helper takes about as long to start as two runs take
_MOST_HELPERS = 4  # by then, the pass waits for its suite


class WithHelpers(Steps):
    """Without enough such runs, or cores, these are plain calls."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._runs: set[str] = set()
        self._children: list[Child[None]] = []
        # A lane gets the helper back that it has just had, and with it a lease that lingers there.
        self._free: LifoQueue[Child[None] | None] = LifoQueue()

    def load(self, found: PassResult) -> PassResult:
        self._start(found)
        runs = list(found.runs)

        def load(index: int) -> None:
            if runs[index].name in self._runs:
                runs[index] = runs[index].through(lambda each: self._ask(load_run, each))

        in_lanes(load, range(len(runs)), len(self._children))
        return super().load(replace(found, runs=runs))

    def stage(self, name: str, stage: Stage, result: RunResult) -> RunResult:
        if result.name not in self._runs:
            return super().stage(name, stage, result)

        def by_a_helper(each: RunResult) -> RunResult:
            with self._workspace.meter(f"{name} {each.name}", backlog_size(each)):
                return replace(self._ask(stage, each), run=each.run)

        return super().stage(name, by_a_helper, result)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            for child in () if failure else self._children:
                child.send(None)
                child.pipe.poll(None)  # until it has given up its leases
        finally:
            for child in self._children:
                child.stop()

    def _start(self, found: PassResult) -> None:
        workspace, names = self._workspace, _small_new_runs(self._workspace, found)
        if len(names) < _FEWEST_RUNS or sys.platform != "linux" or not has_one_thread():
            return
        if (cores := usable_cores()) > 1:
            for name in names:
                workspace.home_of(name)  # so that all take a name for the same keys
            with suppress(OSError):  # at a limit on memory or processes, fewer will do
                for _ in range(min(cores, _MOST_HELPERS)):
                    self._children.append(Child(lambda pipe: _serve(workspace, pipe)))
                    self._free.put(self._children[-1])
                    self._runs, self.lanes = names, len(self._children)

    def _ask(self, stage: Stage, result: RunResult) -> RunResult:
        child, reply = self._free.get(), None
        try:
            if child is None:
                return stage(result)
            with suppress(EOFError, OSError):
                child.pipe.send(_packed((stage, result), self._workspace))
                reply = child.pipe.recv()
        finally:
            # One that has not answered is never asked again. Its lane goes on in this process.
            self._free.put(child if isinstance(reply, bytes) else None)
        if not isinstance(reply, bytes):
            raise CkptflowError(f"{result.name}: a process of ckptflow's was killed. Run again.")
        answer, warnings = _Unpacker(reply, self._workspace).load()
        for warning in warnings:
            self._workspace.warn_once(warning)
        if isinstance(answer, RunResult):
            return answer
        raise RuntimeError(f"In a helper:\n{answer}")


def _small_new_runs(workspace: Workspace, found: PassResult) -> set[str]:
    """Each has one folder on a disk and no catalog yet, so that little has to be sent along."""
    # A process that deletes has to see for itself all signs that the store's locks are unsound.
    deletes = any(s.prune or s.expire or s.slim for s in (each.run.settings for each in found.runs))
    is_limited = workspace.settings.jobs or workspace.settings.max_bandwidth
    if deletes or is_limited or workspace.has_folders:
        return set()
    folders, small = Counter(each.name for each in found.runs), []
    for run in (each.run for each in found.runs if is_unread(each)):
        if folders[run.name] == 1 and run.folder and run.scan.source is LOCAL:
            sizes = [file.size or 0 for save in run.scan.checkpoints for file in save.files]
            small += [run] if len(sizes) <= MANY_FILES and sum(sizes) <= SMALL_RUN else []
    with suppress(AccessDeniedError):
        if len(small) >= _FEWEST_RUNS:
            cataloged = workspace.catalog.list("checkpoints/", glance=True)
            return {run.name for run in small if run.tables.key("checkpoints") not in cataloged}
    return set()


def _serve(inherited: Workspace, pipe: Connection) -> None:
    warnings: list[str] = []
    workspace = inherited.reopened(warnings.append)
    while request := pipe.recv():
        try:
            stage, result = _Unpacker(request, workspace).load()
            reply = _packed((result.through(stage), warnings), workspace)
        except Exception:
            reply = _packed((traceback.format_exc(), warnings), workspace)
        pipe.send(reply)
        warnings.clear()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()


def _own(workspace: Workspace) -> tuple[object, ...]:
    """What is sent only as its number here, since each process has its own."""
    return workspace, workspace.archive, workspace.catalog, LOCAL


def _packed(value: object, workspace: Workspace) -> bytes:
    own = _own(workspace)
    pickler = pickle.Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    # By type, since a `persistent_id` would be called for each of thousands of objects.
    ways: dict[type, Callable[[Any], Any]] = {Shelved: lambda each: (tuple, (list(each),))}
    ways |= dict.fromkeys(map(type, own), lambda each: (_own, (own.index(each),)))
    pickler.dispatch_table = copyreg.dispatch_table | ways
    pickler.dump(value)
    return buffer.getvalue()


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, workspace: Workspace) -> None:
        super().__init__(io.BytesIO(data))
        self._own = _own(workspace)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._own.__getitem__ if found is _own else found
