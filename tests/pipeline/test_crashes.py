"""A pass that archives, prunes and expires is killed at its writes, and at random moments."""

import itertools
import json
import os
import random
import shutil
import time

import pytest

from ckptflow import catalog
from tests.pipeline.crashing import kill_after, start, was_killed
from tests.shortcuts import sample
from tests.support import Archive, Trainer, contents

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

CONFIG = """
allow_same_disk = true
prune = { keep_last = 1, min_keep = 1 }
expire = { keep_every = 100, min_keep = 1 }
"""
STABLE = ("name", "step", "attempt", "status", "on_disk", "is_latest", "saved_at")


class Scene:
    """A run and an empty archive, laid out anew for each crash."""

    def __init__(self, location, template):
        self.location, self.template, self.count = location, template, itertools.count()
        self.source = template.parent / "run"
        self.original = contents(template)

    def reset(self):
        shutil.rmtree(self.source, ignore_errors=True)
        shutil.copytree(self.template, self.source)
        self.archive = Archive(f"{self.location}/{next(self.count)}")

    def make_a_pass(self):
        self.archive.run(self.source)

    def state(self):
        archive = self.archive
        return (
            contents(self.source),
            sorted(os.listdir(self.source)),
            [[row[k] for k in STABLE] + [bool(row["archive_uri"])] for row in self.rows()],
            sorted((event["action"], event["name"]) for event in archive.table("events")),
            archive.open_findings(),
            [key for key in archive.keys("/") if "/log/" not in key],
        )

    def rows(self):
        return self.archive.table("checkpoints")

    def assert_nothing_is_lost(self, checkpoints, may_expire):
        store, whole = self.archive.store, set()
        for key in self.archive.keys("/manifests/"):
            manifest = json.loads(store.get(key))
            for file in manifest["files"]:
                keys = self.archive.keys(f"{manifest['version']}/{file['path']}")
                assert [store.get(each) for each in keys] == [self.original[file["path"]]]
            whole.add(manifest["name"])
        expired = {json.loads(store.get(key))["name"] for key in self.archive.keys("/expired/")}
        assert expired <= may_expire
        on_disk = contents(self.source)
        for name, (marker, files) in checkpoints.items():
            if (self.source / marker).exists():  # what a trainer would take for a checkpoint
                assert all(on_disk.get(file) == self.original[file] for file in files)
            else:
                assert name in whole | expired
        if store.list("catalog/checkpoints/"):
            rows = catalog.open(f"{self.archive.location}/catalog").table("checkpoints")
            assert rows.num_rows == len(checkpoints)


SCENES = ["folders to a folder", "folders to S3", "bundles to a folder"]


@pytest.fixture(params=sample(SCENES, SCENES[0]))
def scene(request, tmp_path):
    on_s3 = request.param.endswith("S3")
    location = request.getfixturevalue("s3_location") if on_s3 else tmp_path
    stride = "100" if request.param.startswith("folders") else "200"  # so that step 150 expires
    (tmp_path / "ckptflow.toml").write_text(CONFIG.replace("100", stride))
    if request.param.startswith("folders"):
        template = Trainer(tmp_path / "template").save(100, 150, 200).folder
        checkpoints, marker = ["checkpoint-100", "checkpoint-150", "checkpoint-200"], ""
    else:
        template = request.getfixturevalue("real_run")("tf1-saver")
        checkpoints, marker = [f"model.ckpt-{step}" for step in (150, 200, 250)], ".index"
    scene = Scene(location, template)
    scene.is_on_s3 = on_s3
    scene.checkpoints = {
        name: (name + marker, [file for file in scene.original if file.startswith(name)])
        for name in checkpoints
    }
    scene.reset()
    scene.make_a_pass()
    scene.undisturbed = scene.state()
    assert {action for action, _ in scene.undisturbed[3]} == {"archived", "pruned", "expired"}
    return scene


def recover(scene):
    scene.assert_nothing_is_lost(scene.checkpoints, {"checkpoint-150", "model.ckpt-150"})
    scene.make_a_pass()
    assert scene.state() == scene.undisturbed


def test_a_crash_at_every_write(scene, thorough):
    # Primes, so that the sample does not fall in step with the writes that each file repeats.
    stride = 1 if thorough else 17 if scene.is_on_s3 else 7
    for number in itertools.count(step=stride):
        scene.reset()
        if not was_killed(start(scene.make_a_pass, die_at=number)):
            break
        recover(scene)
    assert number - stride >= 40  # the last write that it died at


@pytest.mark.parametrize("scene", sample(SCENES, SCENES[0]), indirect=True)
@pytest.mark.slow
def test_kills_at_random_moments(scene, thorough):
    rng = random.Random(1)
    scene.reset()
    began = time.monotonic()
    assert not was_killed(start(scene.make_a_pass))
    duration = time.monotonic() - began
    for _ in range(10 if thorough else 3):
        scene.reset()
        for _ in range(2):  # the pass that recovers is killed too
            kill_after(scene.make_a_pass, rng.uniform(0, duration))
        recover(scene)


@pytest.mark.slow
def test_a_crash_at_every_write_of_a_restore(folder_archive, real_run, tmp_path):
    for name, marker in (("hf-lora", "checkpoint-15"), ("tf-sharded", "ckpt-30.index")):
        folder_archive.run(source := real_run(name))
        folder_archive("restore", name, "--to", "expected")
        expected = contents("expected")
        shutil.rmtree("expected")

        def restore(name=name):
            folder_archive("restore", name, "--to", "out")

        for number in itertools.count():
            shutil.rmtree("out", ignore_errors=True)
            if not was_killed(start(restore, die_at=number)):
                break
            if (tmp_path / "out" / marker).exists():
                assert expected.keys() - contents("out").keys() <= {"checkpoint"}
            restore()
            assert contents("out") == expected
        assert number > 2
        assert expected.items() <= contents(source).items()
