"""A seeded job on several hosts, with an oracle that knows which attempt wrote each byte."""

import json
import random
import shutil
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from ckptflow.stores.folder.store import FolderStore
from tests.hosts.support import LAYOUTS, Cluster
from tests.support import Archive, contents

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
        self.dead_hosts = []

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
        return whole

    def tell(self, what, *details):
        self.story.append((what, *details))

    def fault(self, kind, *details):
        self.faults[kind] += 1
        self.tell(kind, *details)

    def save(self, on=None):
        self.step += 10
        self.saves.append((self.step, self.attempt))
        self.cluster.save(self.step, on=on, mark=self.attempt, after=self.rng.choice([5, 600]))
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

    def restart(self):
        if self.rng.random() < 0.5:
            self.save(on=self.rng.sample(self.nodes, len(self.nodes) - 1))
        for node in (node for node in self.nodes if self.rng.random() < 0.4):
            self.dead_hosts.append((node, self.cluster.replace(node)))
            self.fault("host replaced", node)
        self.fault("restart")
        before, found = None, set()
        for node in self.rng.sample(self.nodes, len(self.nodes)):
            out = self.cluster(node, "resume", "--fresh").out
            self.tell("resume", node, out)
            before = self.whole_saves() if before is None else before
            on_disk = contents(self.cluster.disks[node]).items()
            name = Path(out.strip()).name
            held = [s for s in self.saves if self.files(s, node).items() <= on_disk]
            fits = [s for s in held if any(name in path.split("/") for path in self.files(s, node))]
            assert fits or not out, f"node {node} was not given its part"
            found.add(fits[-1] if out else None)
            if self.rng.random() < 0.5:
                self.upload_late()
        [chosen] = found
        assert chosen == max(before, key=self.saves.index, default=None), f"{chosen} of {before}"
        self.step, self.attempt = chosen[0] if chosen else 0, self.attempt + 1

    def prune(self):
        node = self.rng.choice(self.nodes)
        before = contents(self.cluster.disks[node]).items()
        flags = ["--keep-last", 1, "--min-keep", 1, "--apply", "--allow-same-disk"]
        self.tell("prune", node, self.cluster(node, "prune", *flags, status=None).out)
        gone = before - contents(self.cluster.disks[node]).items()
        safe = {
            f
            for save in self.whole_saves()
            for n in self.nodes
            for f in self.files(save, n).items()
        }
        assert gone <= safe, "a share was pruned that cannot be restored"

    def expire(self):
        before = self.whole_saves()
        with killed_at(self.rng.randrange(30)):
            flags = ["--keep-last", 1, "--min-keep", 1, "--apply"]
            self.tell("expire", self.archive("expire", "exp", *flags, status=None).out)
        if before:
            assert max(before, key=self.saves.index) in self.whole_saves(), "the last save is gone"

    def rotate(self):
        disk = self.cluster.disks[node := self.rng.choice(self.nodes)]
        self.tell("rotate", node)
        saves = [path for path in disk.glob("*") if path.name not in _POINTERS]
        for path in sorted(saves, key=lambda path: path.stat().st_mtime)[:-2]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def play(self, steps):
        actions = [self.save, self.upload] * 3
        actions += [self.restart, self.upload_late, self.prune, self.expire, self.rotate]
        self.cluster.on_all("resume")
        for action in self.rng.choices(actions, k=steps):
            action()
            self.whole_saves()
        self.restart()
        self.save()
        self.cluster.on_all("archive")
        assert self.saves[-1] in self.whole_saves(), "the last save did not become whole"
