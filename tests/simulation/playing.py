"""Turns a seed into a world and plays it to its end."""

import contextlib
import functools
import os
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.simulation import commands, mishaps, product, training
from tests.simulation.archives import FolderArchive, S3Archive
from tests.simulation.layouts import DEEPSPEED, GAN, HUGGING_FACE
from tests.simulation.world import Stop, World

_EVERY_NTH_ON_S3 = 17  # has no factor in common with the number of mishaps
_MISHAP_SHARE = 0.55
_ORDINARY = {
    training.save: 12,
    training.rotate: 8,
    commands.archive: 12,
    commands.expire: 12,
    commands.resume: 8,
    commands.prune: 6,
    commands.latest: 4,
    commands.run: 2,
    commands.pin: 2,
    commands.restore_step: 2,
    commands.rollback: 2,
    commands.undo: 2,
    commands.unpin: 2,
    commands.restore_copy: 1,
    commands.check: 1,
    commands.verify: 1,
    commands.rebuild: 1,
    commands.finish: 1,
    commands.status: 1,
}


class Options(NamedTuple):
    steps: int = 20
    only: tuple = ()  # kinds of mishap
    ignore: tuple = ()  # rules
    keep_going: bool = False
    compress: bool = False
    server: object = None  # MinIO; without it every archive is a folder


class Outcome(NamedTuple):
    seed: int
    faults: Counter
    counts: Counter
    violations: list
    story: list


def scratch_space():
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def is_on_s3(seed):
    return seed % _EVERY_NTH_ON_S3 == 0


@functools.cache
def _client(server):
    return server.client()


def _setting(seed, only):
    """A few kinds of mishap a world: all at once would leave the oracle nothing to demand."""
    rng = random.Random(f"setting {seed}")
    kinds = [mishaps.ALL[name] for name in only or mishaps.ALL]
    main = kinds[seed % len(kinds)]
    layouts = [HUGGING_FACE, HUGGING_FACE, GAN, DEEPSPEED]
    settings = [(layout, named) for layout in layouts for named in (True, True, False)]
    layout, named = rng.choice([each for each in settings if mishaps.fits(main, *each)])
    others = [kind for kind in kinds if mishaps.fits(kind, layout, named)]
    interruptions = [kind for kind in (mishaps.kill, mishaps.lost_lease) if kind in others]
    return layout, named, [main, *rng.choices(others, k=3), *interruptions]


def _live(world, kinds, steps):
    rng = world.rng
    training.save(world, world.current, rng.randint(2, 4))
    if rng.random() < 0.8:
        commands.archive(world, world.current)
    for number in range(steps):
        world.counts["steps"] += 1
        if number == 1:
            kinds[0](world, world.current)
        elif rng.random() < _MISHAP_SHARE:
            rng.choice(kinds)(world, world.current)
        else:
            [act] = rng.choices(list(_ORDINARY), list(_ORDINARY.values()))
            anywhere = act is not training.save and rng.random() < 0.3
            act(world, rng.choice(world.folders) if anywhere else world.current)
    # Whatever went wrong must show in the end: lean on the archive as hard as is allowed.
    for act in (commands.archive, commands.prune, commands.expire, commands.resume):
        act(world, world.current)


def play(seed, options):
    layout, named, kinds = _setting(seed, options.only)
    with contextlib.ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(prefix="simulation-", dir=scratch_space())
        root = Path(stack.enter_context(scratch)).resolve()
        stack.enter_context(contextlib.chdir(root))
        stack.enter_context(product.short_waits())
        if options.compress:
            stack.enter_context(mock.patch.dict(os.environ, CKPTFLOW_COMPRESS="true"))
            stack.enter_context(mock.patch("tests.simulation.layouts.FROZEN_BYTES", 64 << 10))
        archive = FolderArchive(root / "archive")
        if options.server and is_on_s3(seed):
            stack.enter_context(mock.patch.dict(os.environ, options.server.environment))
            archive = S3Archive(_client(options.server), root.name)
        world = World(seed, root, archive, layout, named, options.keep_going, options.ignore)
        world.counts["worlds on MinIO"] += isinstance(archive, S3Archive)
        disks = "a disk for each host" if named else "one shared disk"
        world.tell(f"Seed {seed}: {layout.name}, {disks}, archive in {archive.location}")
        with contextlib.suppress(Stop):
            _live(world, kinds, options.steps)
    return Outcome(seed, world.faults, world.counts, world.violations, world.story)
