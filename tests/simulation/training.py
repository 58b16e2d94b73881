"""What a trainer does on a good day: it saves, rotates, and goes on from where it is told."""

from tests.simulation.layouts import name_of
from tests.simulation.truth import Save, Start

STRIDE = 10


def _begin(world, folder, parent, **facts):
    truth = world.truth
    folder.start = Start(truth.next_number(), truth.commands, _setting(folder), parent, **facts)
    truth.starts.append(folder.start)


def _setting(folder):
    return folder.host, folder.name, folder.skew


def _last(start):
    return start and (start.saves[-1] if start.saves else start.parent)


def _launch_if_need_be(world, folder, step):
    """By hand, with no word to ckptflow, if this save cannot be the running trainer's next."""
    before, last = folder.start, _last(folder.start)
    goes_on = step == (last.step if last else 90) + STRIDE
    if before and goes_on and before.setting == _setting(folder):
        return
    parent = next((save for save in last.ancestry() if save.step < step), None) if last else None
    _begin(world, folder, parent)
    if launch := folder.launch:
        saves = [save for save in world.truth.saves if save.job.family == folder.job.family]
        first = min((save.step for save in saves if save.archived), default=step)
        is_below = launch.parent and step < launch.parent.step
        if is_below or step <= first or (before and step <= before.must_reach):
            folder.start.must_reach = max((save.step for save in saves), default=0)


def begin_save(world, folder, step, finished=False):
    """Record a save that is about to be written, at the folder's time."""
    truth = world.truth
    world.clock += 600 + world.rng.randrange(5, 60)
    serial, loss = len(truth.saves) + 1, round(world.rng.uniform(1, 2), 9)
    files = world.layout.files(serial, step, loss, folder.job.width)
    truth.rivals |= any(
        other.writer is not folder and other.serial > folder.caught_up
        for other in truth.saves
        if world.named or other.job.family == folder.job.family
        if other.arrived or other.writer.exists
    )
    save = Save(serial, folder.job, folder, step, loss, files, {world.clock + folder.skew})
    save.finished = finished
    if finished:
        _launch_if_need_be(world, folder, step)
        start = save.start = folder.start
        save.parent, save.rejected = _last(start), start.rejected
        save.may_be_rejected = any(
            other.may_be_rejected for other in (start.saves if start.recorded else truth.saves)
        )
        start.saves.append(save)
    truth.add(save)
    folder.caught_up = serial
    return save


def save(world, folder, times=1):
    for _ in range(times):
        folder.step += STRIDE
        saved = begin_save(world, folder, folder.step, finished=True)
        files = dict(saved.files)
        if world.layout.pointer and folder.moves_pointer:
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


def go_on_from(world, folder, saved, recorded):
    """`saved` is None for a start from scratch."""
    recorded &= not (world.truth.registry_lost or (saved or folder).job.lost_trace)
    _begin(world, folder, saved, recorded=recorded)
    if not any(save.arrived for save in world.truth.saves if save.job is folder.job):
        own = saved and saved.job is folder.job
        if not own:
            folder.job.prepared, folder.job.replaces = True, None
    folder.prepared = True
    folder.step = saved.step if saved else 90
    if saved:
        folder.job, folder.caught_up = saved.job, max(folder.caught_up, saved.serial)
        if recorded:  # it comes after all that was saved, seen or not
            folder.caught_up = len(world.truth.saves)
    world.truth.rivals |= len({save.job for save in world.on_disk(folder)}) > 1
