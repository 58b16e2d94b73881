"""What a trainer does on a good day: it saves, rotates, and goes on from where it is told."""

from tests.simulation.layouts import name_of
from tests.simulation.truth import Save

STRIDE = 10


def begin_save(world, folder, step):
    """Record a save that is about to be written, at the folder's time."""
    truth = world.truth
    world.clock += 600 + world.rng.randrange(5, 60)
    serial, loss = len(truth.saves) + 1, round(world.rng.uniform(1, 2), 9)
    files = world.layout.files(serial, step, loss)
    truth.rivals |= any(
        other.writer is not folder and other.serial > folder.caught_up
        for other in truth.saves
        if world.named or other.job.family == folder.job.family
        if other.arrived or other.writer.exists
    )
    save = Save(serial, folder.job, folder, step, loss, files, {world.clock + folder.skew})
    truth.add(save)
    folder.caught_up = serial
    return save


def save(world, folder, times=1):
    for _ in range(times):
        folder.step += STRIDE
        saved = begin_save(world, folder, folder.step)
        files = dict(saved.files)
        if world.layout.pointer:
            files[world.layout.pointer] = next(iter(saved.parts)).encode()
        world.disks.write(folder, files, *saved.times)
        skew = f", clock {folder.skew / 3600:+g} h" if folder.skew else ""
        world.tell(f"{folder} saves {saved}, loss {saved.loss:.3f}{skew}")


def rotate(world, folder):
    """Keep the one to three that were saved last."""
    files = world.disks.read(folder).files
    kept = world.truth.whole(files)[-world.rng.randint(1, 3) :]
    names = {name_of(path) for path, _ in files.items() & world.truth.written.keys()}
    old = sorted(names - {name for save in kept for name in save.parts})
    if kept and old:
        world.disks.remove(folder, *old)
        world.tell(f"{folder} rotates {', '.join(old)} away")


def go_on_from(world, folder, saved):
    """`saved` is None for a start from scratch."""
    if not any(save.arrived for save in world.truth.saves if save.job is folder.job):
        own = saved and saved.job is folder.job
        if not own:
            folder.job.prepared, folder.job.replaces = True, None
    folder.prepared = True
    folder.step = saved.step if saved else 90
    if saved:
        folder.job, folder.caught_up = saved.job, max(folder.caught_up, saved.serial)
    world.truth.rivals |= len({save.job for save in world.on_disk(folder)}) > 1
