"""The whole life of an archive, as every real store and every stand-in must get through it."""

import json
import os
from pathlib import Path

from ckptflow.config.loading import load_settings
from ckptflow.stores.buckets.store import BucketStore
from ckptflow.stores.locations import open_configured, open_store
from tests.pipeline import crashing
from tests.stores.helpers import BLOCK
from tests.support import Trainer, ckptflow, contents, names


def configure(location, settings=""):
    Path("ckptflow.toml").write_text(f'archive = "{location}"\nlock_timeout = "2m"\n{settings}')


def deleted(result):
    return [row["name"] for row in result.json["plan"] if row["action"] == "delete"]


def record_downloads(monkeypatch):
    """The keys of the data that is read from now on."""
    keys, read = [], BucketStore.read

    def recording(self, key, start, size, *rest, **options):
        keys.extend([key] * (size > 1))  # one byte tells a missing key from a missing bucket
        return read(self, key, start, size, *rest, **options)

    monkeypatch.setattr(BucketStore, "read", recording)
    return keys


def whole_cycle(monkeypatch, *, is_versioned=False):
    downloads = record_downloads(monkeypatch)
    trainer = Trainer("exp").save(10, 20)
    trainer.size = BLOCK + 1000
    saved = contents(trainer.save(30).folder, "checkpoint-30")
    assert ckptflow("archive", "exp").err == ""
    trainer.size = 256
    second = ckptflow("run", "--direct", trainer.save(40).folder, "--json")
    assert (len(second.json["checkpoints"]), second.json["errors"]) == (4, [])

    rules = ("--min-keep", 1, "--apply", "--json", "--keep-last")
    assert deleted(ckptflow("prune", "exp", *rules, 1)) == names(10, 20, 30)
    expired = ckptflow("expire", "exp", *rules, 2)
    assert deleted(expired) == names(10, 20)
    assert bool(expired.json["freed_bytes"]) != is_versioned
    verified = ckptflow("verify", "--json").json
    assert (verified["runs"][0]["versions"], verified["findings"]) == (2, [])
    assert (trainer.steps, downloads) == ([40], [])

    ckptflow("restore", "exp", "--step", 30, "--to", "back")
    assert contents("back", "checkpoint-30") == saved


def at_once(commands):
    """Each in a process of its own."""
    gate, opener = os.pipe()

    def waiting(command):
        return lambda: os.read(gate, 1) and command()

    children = [crashing.start(waiting(command)) for command in commands]
    os.write(opener, bytes(len(children)))
    statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]
    os.close(gate)
    os.close(opener)
    assert statuses == [0] * len(children)


def eight_writers():
    """Four share one run, and four add runs of their own to the one list."""
    settings = load_settings()
    folders = ["shared"] * 4 + [f"own-{number}" for number in range(4)]
    for seed, folder in enumerate(dict.fromkeys(folders)):
        Trainer(folder, seed=seed).save(10)

    at_once([lambda folder=folder: ckptflow("archive", folder) for folder in folders])

    store = open_configured(settings.archive, settings)
    assert json.loads(store.get("runs.json"))["runs"].keys() >= {*folders}
    stored = [key.split("/")[1] for key in store.list("runs/") if "/manifests/" in key]
    assert [stored.count(folder) for folder in folders] == [1] * 8
    assert "sound" in ckptflow("verify", "shared", "--deep").out


def count_at_once(location, *, processes, turns):
    def count():
        store = open_store(location)
        for _ in range(turns):
            with store.lock("run", 100) as lock:
                seen = int(store.get("count") or 0)
                lock.check()
                assert lock.exclusive
                store.put("count", b"%d" % (seen + 1))

    at_once([count] * processes)
    assert open_store(location).get("count") == b"%d" % (processes * turns)
