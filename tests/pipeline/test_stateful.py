"""A trainer saves, overwrites, rotates and restarts while ckptflow works on its folder."""

import random
import shutil

import pytest

from tests.shortcuts import s3_is_slow, sample
from tests.support import Trainer, contents


class World:
    def __init__(self, archive, folder, seed):
        self.archive, self.rng = archive, random.Random(seed)
        self.trainer = Trainer(folder, seed=seed).save(10)
        self.step = 10
        self.rows = set()
        archive.run(folder)

    def on_disk(self):
        folder = self.trainer.folder
        return {path.name: contents(folder, path.name) for path in folder.glob("checkpoint-*")}

    def stored(self):
        return {r["version"]: r for r in self.archive.table("checkpoints") if r["archive_uri"]}

    def fetch(self, row):
        """By hand, since a restore would itself change the history."""
        return self.archive.contents(row)

    def save(self):
        self.step += 10
        self.trainer.save(self.step, loss=self.rng.random())

    def overwrite_unseen(self):
        """Other bytes with the same sizes and mtimes."""
        path = self.trainer.path(self.rng.choice(self.trainer.steps))
        clock, self.trainer.clock = self.trainer.clock, path.stat().st_mtime
        state = (path / "trainer_state.json").read_bytes()
        self.trainer.save(int(path.name.split("-")[1]), after=0)
        (path / "trainer_state.json").write_bytes(state)
        shutil.copystat(path / "scheduler.pt", path / "trainer_state.json")
        self.trainer.clock = clock

    def rotate(self):
        self.trainer.remove(*self.rng.sample(self.trainer.steps, len(self.trainer.steps) > 1))

    def restart(self):
        self.step = self.rng.randrange(0, self.step, 10)
        self.save()

    def make_a_pass(self):
        self.archive.run(self.trainer.folder, "--settle", 0)
        stored = [self.fetch(row) for row in self.stored().values() if row["on_disk"]]
        assert sorted(map(repr, stored)) == sorted(
            repr(dict(sorted(files.items()))) for files in self.on_disk().values()
        )

    def hook(self):
        self.archive("archive", self.trainer.folder)

    def prune(self):
        before = self.on_disk()
        self.archive.prune(
            self.trainer.folder, "--keep-last", 1, "--min-keep", self.rng.choice("12")
        )
        after = self.on_disk()
        assert after
        assert after.items() <= before.items()
        stored = [self.fetch(row) for row in self.stored().values()]
        assert all(before[name] in stored for name in before.keys() - after.keys())

    def expire(self):
        disk = list(self.on_disk().values())
        needed = [files for row in self.stored().values() if (files := self.fetch(row)) in disk]
        self.archive("expire", "exp", "--keep-every", 50, "--min-keep", 1, "--apply")
        stored = [self.fetch(row) for row in self.stored().values()]
        assert all(files in stored for files in needed)

    def restore(self):
        row = self.rng.choice(list(self.stored().values()))
        before = self.on_disk()
        result = self.archive(
            "restore", "exp", "--to", self.trainer.folder, "--version", row["version"], status=None
        )
        fits = before.get(row["name"]) in (None, self.fetch(row))
        assert result.status == (0 if fits else 3), result
        assert self.on_disk() == {row["name"]: self.fetch(row)} | before

    def lose_the_disk(self):
        self.make_a_pass()
        [latest] = self.archive.table("checkpoints", is_latest=True)
        shutil.rmtree(self.trainer.folder)
        path = self.archive("resume", self.trainer.folder).path
        assert contents(self.trainer.folder, path.name) == self.fetch(latest)
        self.step = latest["step"]

    def act(self):
        actions = {
            self.save: 6,
            self.overwrite_unseen: 2,
            self.rotate: 1,
            self.restart: 1,
            self.make_a_pass: 2,
            self.hook: 2,
            self.prune: 3,
            self.expire: 2,
            self.restore: 2,
            self.lose_the_disk: 1,
        }
        [action] = self.rng.choices(list(actions), list(actions.values()))
        action()
        versions = [row["version"] for row in self.archive.table("checkpoints")]
        assert len(versions) == len(set(versions))
        assert self.rows <= set(versions), action
        self.rows = set(versions)


@pytest.mark.parametrize("seed", sample(range(3), 0))
@s3_is_slow
def test_nothing_is_deleted_that_was_not_restorable(archive, tmp_path, seed):
    on_s3 = archive.location.startswith("s3:")
    world = World(archive, tmp_path / "exp", seed + 100 * on_s3)

    for _ in range(30 if on_s3 else 100):
        world.act()

    archive("verify", "--deep")
    assert archive.table("events", action="pruned")
