"""A seeded job on several hosts, with an oracle that knows which attempt wrote each byte.

`make soak-hosts` plays many.
"""

import io
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import chdir, contextmanager, redirect_stderr
from pathlib import Path
from unittest import mock

from ckptflow.stores.folder.store import FolderStore
from tests.hosts import support
from tests.hosts.support import Cluster
from tests.simulation.product import short_waits
from tests.support import Archive, contents

LAYOUTS = [*support.LAYOUTS, support.own_optimizers, support.own_checkpoints, support.own_files]
LAYOUTS += [support.with_floats] * 5
_SHAREABLE = (support.per_rank_folder, support.deepspeed, support.with_floats)
_POINTERS = ("latest", "latest_checkpointed_iteration.txt")


class _Killed(BaseException):
    pass


@contextmanager
def killed_at(number):
    """From that write to the archive on, none succeeds."""
    writes = iter(range(10**9))

    def guarded(real):
        def write(*arguments, **options):
            if next(writes) >= number:
                raise _Killed
            return real(*arguments, **options)

        return write

    methods = {name: guarded(getattr(FolderStore, name)) for name in ("put", "delete", "writer")}
    with mock.patch.multiple(FolderStore, **methods):
        try:
            yield
        except _Killed:
            return


class Job:
    def __init__(self, seed):
        self.rng, self.faults, self.story = random.Random(seed), Counter(), []
        self.archive = Archive(Path("archive").absolute())
        self.cluster = Cluster(self.archive, self.rng.choice(LAYOUTS), self.rng.choice([2, 2, 3]))
        self.nodes, self.attempt, self.step = range(self.cluster.nodes), 0, 0
        self.saves = []  # step and attempt, in the order in which they were written
        self.dead_hosts, self.ever_whole, self.left_open = [], set(), []
        self.is_scheduled = self.rng.random() < 0.5
        self.is_shared = self.cluster.layout in _SHAREABLE and self.rng.random() < 0.4
        if self.is_shared:
            self.cluster.disks = self.cluster.disks[:1] * len(self.nodes)

    def files(self, save, node):
        files = self.cluster.layout(save[0], node, len(self.nodes), save[1])
        return {path: data for path, data in files.items() if path not in _POINTERS}

    def whole_saves(self):
        """Each version must be all of one attempt's save, byte for byte."""
        stored = {}
        for key in self.archive.keys("/manifests/"):
            manifest = json.loads(self.archive.store.get(key))
            data = self.archive.keys(f"-{manifest['version']}/")
            group = stored.setdefault(
                (manifest["step"], manifest["arrival"], manifest["saved_at"]), set()
            )
            assert len(data) == len(manifest["files"]), f"{key} lacks data"
            group.update(self.archive.store.get(each) for each in data)
        whole = []
        for (step, *_), data in stored.items():
            written = {
                s: {d for n in self.nodes for d in self.files(s, n).values()} for s in self.saves
            }
            fits = [save for save in self.saves if save[0] == step and data <= written[save]]
            assert fits, f"step {step} is a mixture"
            whole += [save for save in fits if data == written[save]]
        self.ever_whole.update(whole)
        return whole

    def last_good(self, saves):
        return max((s for s in saves if "nan" not in str(s[1])), key=self.saves.index, default=None)

    def tell(self, what, *details):
        self.story.append((what, *details))

    def fault(self, kind, *details):
        self.faults[kind] += 1
        self.tell(kind, *details)

    def save(self, on=None, after=None):
        self.step += 10
        self.saves.append((self.step, self.attempt))
        self.cluster.save(
            self.step, on=on, mark=self.attempt, after=after or self.rng.choice([5, 600])
        )
        self.tell("save", self.saves[-1], on)

    def upload(self):
        for node in self.rng.sample(self.nodes, self.rng.randint(1, len(self.nodes))):
            if self.rng.random() < 0.25:
                self.fault("kill", node, number := self.rng.randrange(14))
                with killed_at(number):
                    self.cluster(node, "archive", status=None)
            else:
                self.tell("archive", node, self.cluster(node, "archive", status=None).out)

    def upload_late(self):
        if self.dead_hosts:
            node, disk = self.dead_hosts.pop(self.rng.randrange(len(self.dead_hosts)))
            self.fault("late part", node)
            where = ["--name", "exp", "--node", f"{node}/{len(self.nodes)}"]
            self.archive("archive", disk, *where, status=None)

    def go_nan(self):
        if self.cluster.layout is support.with_floats and "nan" not in str(self.attempt):
            self.fault("NaN")
            self.attempt = f"nan{self.attempt}"
            self.save()

    def next_attempt(self):
        self.attempt = int(str(self.attempt).removeprefix("nan")) + 1

    def restart_by_itself(self):
        """The launcher does, in the middle of a save, which it then makes again at once."""
        if "nan" not in str(self.attempt):
            self.save(on=self.rng.sample(self.nodes, self.rng.randint(1, len(self.nodes))))
            self.upload()
            self.fault("restart by the launcher")
            self.step -= 10
            self.next_attempt()
            self.save(after=1)

    def restart_after_an_outage(self):
        """All hosts hold a save that the store has missed, and come back together."""
        if "nan" in str(self.attempt):
            return
        self.save()
        self.fault("outage")
        self.requeue()
        names = self.cluster.resume_at_once()
        assert all(str(self.step) in name for name in names), names
        assert self.saves[-1] in self.whole_saves()
        self.next_attempt()

    def requeue(self):
        if self.is_scheduled:
            os.environ["SLURM_JOB_ID"] = str(len(self.story))
        if not self.is_shared and self.has_started and self.rng.random() < 0.3:
            self.rng.shuffle(self.cluster.disks)
            self.fault("renumbered", [disk.parent.name for disk in self.cluster.disks])

    def restart(self):
        if self.rng.random() < 0.5:
            self.save(on=self.rng.sample(self.nodes, len(self.nodes) - 1))
        if self.is_shared and self.rng.random() < 0.4:
            self.fault("disk lost")
            shutil.rmtree(self.cluster.disks[0], ignore_errors=True)
        for node in (n for n in self.nodes if self.rng.random() < 0.4 and not self.is_shared):
            self.dead_hosts.append((node, self.cluster.replace(node)))
            self.fault("host replaced", node)
        self.fault("restart")
        self.requeue()
        before, found, given = None, set(), {}
        for node in self.rng.sample(self.nodes, len(self.nodes)):
            out = given[node] = self.cluster(node, "resume", "--fresh").out
            self.tell("resume", node, out)
            before = self.whole_saves() if before is None else before
            on_disk = contents(self.cluster.disks[node]).items()
            name = Path(out.strip()).name
            held = [s for s in self.saves if self.files(s, node).items() <= on_disk]
            fits = [s for s in held if any(name in path.split("/") for path in self.files(s, node))]
            assert fits or not out, f"node {node} was not given its part"
            found.add(fits[-1] if out else None)
            later = [s for s in held if s[0] > (fits[-1][0] if out else 0)]
            assert not later, f"node {node} would find {later}"
            if self.rng.random() < 0.5:
                self.upload_late()
        [chosen] = found
        # While a start is open, a host may be running with its save, so that stays the choice.
        is_kept = self.left_open == [chosen]
        assert is_kept or chosen == self.last_good(before), f"{chosen} of {before}"
        if self.is_scheduled and self.rng.random() < 0.4:
            self.fault("a second rank resumes", node := self.rng.choice(self.nodes))
            assert self.cluster(node, "resume", "--fresh").out == given[node]
            self.left_open = [chosen]
        self.step = chosen[0] if chosen else 0
        self.next_attempt()

    def prune(self):
        node = self.rng.choice(self.nodes)
        before = contents(self.cluster.disks[node]).items()
        flags = ["--keep-last", 1, "--min-keep", 1, "--apply", "--allow-same-disk"]
        self.tell("prune", node, self.cluster(node, "prune", *flags, status=None).out)
        gone = before - contents(self.cluster.disks[node]).items()
        self.whole_saves()  # an expiry gives a save up for good
        safe = {f for s in self.ever_whole for n in self.nodes for f in self.files(s, n).items()}
        assert {data for _, data in gone} <= {data for _, data in safe}, "a share was lost"

    def expire(self):
        before = self.whole_saves()
        with killed_at(self.rng.randrange(30)):
            flags = ["--keep-last", 1, "--min-keep", 1, "--apply"]
            self.tell("expire", self.archive("expire", "exp", *flags, status=None).out)
        if last := self.last_good(before):
            assert last in self.whole_saves(), "the last save is gone"

    def rotate(self):
        disk = self.cluster.disks[node := self.rng.choice(self.nodes)]
        self.tell("rotate", node)
        saves = [path for path in disk.glob("*") if path.name not in _POINTERS]
        saves = [path for path in saves if not path.name.startswith(".")]
        for path in sorted(saves, key=lambda path: path.stat().st_mtime)[:-2]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def play(self, steps):
        actions = [self.save, self.upload] * 3
        actions += [self.restart, self.upload_late, self.prune, self.expire, self.rotate]
        actions += [self.go_nan, self.go_nan, self.restart_by_itself, self.restart_after_an_outage]
        self.has_started = self.rng.random() < 0.8
        if self.has_started:
            self.cluster.on_all("resume")
        for action in self.rng.choices(actions, k=steps):
            action()
            self.whole_saves()
        self.restart()
        self.save()
        self.tell("archive", *(each.out for each in self.cluster.on_all("archive")))
        assert self.saves[-1] in self.whole_saves(), "the last save did not become whole"


def play(seed, steps=25):
    """In the working directory."""
    job = Job(seed)
    # Hosts come one after the other here, so the first would wait in vain.
    timers = {"LEASE": "0.02s", "QUIET": "0.001s", "WRITER": "0.001s"}
    variables = {f"CKPTFLOW_TIMERS__{name}": value for name, value in timers.items()}
    try:
        with short_waits(), mock.patch.dict(os.environ, variables):
            job.play(steps)
    except Exception as error:
        return job, error
    return job, None


def _play_apart(seed):
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stderr(io.StringIO()):
        job, error = play(seed)
    story = [job.cluster.layout.__name__, f"shared: {job.is_shared}", *map(str, job.story)]
    return seed, job.faults, error and "\n".join([*story, *traceback.format_exception(error)])


def soak(first, wanted):
    """Returns the number of seeds that failed."""
    faults, failed = Counter(), 0
    with multiprocessing.Pool(3 * os.cpu_count()) as pool:  # hosts often wait
        for seed, own, story in pool.imap_unordered(_play_apart, range(first, first + wanted)):
            faults += own
            if story:
                failed += 1
                print(f"Seed {seed}: {story}", flush=True)
            if faults.total() >= wanted:
                break
    print(f"{faults.total():,} faults {dict(faults.most_common())}: {failed} violations")
    return failed


if __name__ == "__main__":
    sys.exit(bool(soak(*map(int, sys.argv[1:]))))
