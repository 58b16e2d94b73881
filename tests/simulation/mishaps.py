"""What goes wrong. Each one that takes place is counted as a fault of its function's name."""

import signal

from tests.simulation import commands, training
from tests.simulation.branches import Branches
from tests.simulation.disks import Folder
from tests.simulation.layouts import HUGGING_FACE, name_of, safetensors
from tests.simulation.product import Trap
from tests.simulation.steps import Violation
from tests.simulation.training import STRIDE
from tests.simulation.world import DAY, RUN


def _a_save(world, folder, least=1):
    saves = world.on_disk(folder)
    return world.rng.choice(saves) if len(saves) >= least else None


def _often(world, command, folder):
    if world.rng.random() < 0.6:
        command(world, folder)


def _start(world, folder, command=commands.resume):
    """A job script does not train after a refusal: someone starts other work there."""
    if not command(world, folder) and not world.on_disk(folder):
        folder.job, folder.step = world.new_job(folder.job.family), 90
        folder.job.prepared = True  # it may be the same directory as before
    world.current = folder


def overwrite(world, folder):
    if saves := world.on_disk(folder):
        world.fault("overwrite", f"{folder} saves step {saves[-1].step} again")
        folder.step = saves[-1].step - STRIDE
        training.save(world, folder)


def cut_short(world, folder):
    """In the middle of a file, of a new save or of one that is saved over."""
    step = folder.step + world.rng.choice([0, STRIDE] if folder.step >= 100 else [STRIDE])
    save = training.begin_save(world, folder, step)
    *done, (path, data) = list(save.files.items())[: world.layout.cut_at + 1]
    half = data[: len(data) // 2] + b"%d" % save.serial
    world.truth.written[path, half] = save
    world.disks.write(folder, {**dict(done), path: half}, *save.times)
    world.fault("cut_short", f"{folder} dies while it writes {path} of {save}")
    _often(world, commands.resume, folder)


def torn(world, folder):
    """Between two files: new weights lie beside the old optimizer."""
    old = _a_save(world, folder)
    # Under a wrong clock nothing tells this from a stray mtime.
    if old and not folder.skew and max(old.times) <= world.clock:
        save = training.begin_save(world, folder, old.step)
        world.disks.write(folder, dict(save.weights), *save.times)
        world.fault("torn", f"{folder} writes the weights of {save} over {old}, and dies")
        _often(world, commands.resume, folder)


def _add_to_a_save(world, folder, kind, name, data):
    if save := _a_save(world, folder):
        world.clock += 120
        path = f"{next(iter(save.parts))}/{name}"
        world.truth.written[path, data] = None
        world.disks.write(folder, {path: data}, world.clock + folder.skew)
        world.fault(kind, f"{folder} gets {path}, in {save}")
        _often(world, commands.archive, folder)


def side_file(world, folder):
    data = b'{"accuracy": 0.%d}' % len(world.story)
    _add_to_a_save(world, folder, "side_file", "eval_results.json", data)


def merged_model(world, folder):
    data = safetensors(10_000 + len(world.story))
    _add_to_a_save(world, folder, "merged_model", "merged/model.safetensors", data)


def no_optimizer(world, folder):
    if save := _a_save(world, folder, least=2):
        world.disks.remove(folder, f"{next(iter(save.parts))}/optimizer.pt")
        world.fault("no_optimizer", f"{folder} loses the optimizer of {save}")
        _often(world, commands.archive, folder)


def restart(world, folder):
    if folder.step > 100:
        folder.step = world.rng.randrange(90, folder.step - STRIDE, STRIDE)
        world.fault("restart", f"{folder} goes back to step {folder.step}")
        training.save(world, folder)


def copy_back(world, folder):
    names = {path.partition("/")[0] for path in world.disks.read(folder).files}
    saves = [
        save
        for save in world.truth.saves
        if save.finished and save.job is folder.job and names.isdisjoint(save.parts)
        if save.archived or save.writer is folder
    ]
    if saves and names and not folder.job.lost_trace:
        save, plain = world.rng.choice(saves), world.rng.random() < 0.5
        world.clock += 120
        mtime = world.clock + folder.skew if plain else min(save.times)
        if not save.archived:
            save.times.add(mtime)
            save.is_astray = True
            world.truth.doubt_rollbacks()
        world.truth.uploaded_again.clear()
        world.disks.write(folder, save.files, mtime)
        world.fault("copy_back", f"{save} comes back to {folder} by cp -{'r' if plain else 'a'}")


def _set_clock(world, folder, kind, skew):
    """For a few saves; then the job gets a sound node again. Either start may be by hand."""
    folder.skew = skew
    _often(world, commands.resume, folder)
    world.fault(kind, f"the clock of {folder} is off by {skew / 3600:+g} h")
    for _ in range(world.rng.randint(1, 2)):
        training.save(world, folder, world.rng.randint(1, 2))
        _often(world, commands.archive, folder)
    folder.skew = 0
    _often(world, commands.resume, folder)
    training.save(world, folder, world.rng.randint(0, 2))


def clock_ahead(world, folder):
    """By the time the commands run, one day ahead is in the past and three days are not."""
    _set_clock(world, folder, "clock_ahead", world.rng.choice([DAY, 3 * DAY]))


def clock_behind(world, folder):
    _set_clock(world, folder, "clock_behind", world.rng.choice([-3 * 3600, -DAY]))


def behind_unseen(world, folder):
    """No command sees the saves of the sound clock before those of the other."""
    training.save(world, folder, world.rng.randint(1, 2))
    folder.skew = -DAY
    world.fault("behind_unseen", f"{folder} is launched by hand, with a clock a day behind")
    training.save(world, folder, world.rng.randint(1, 2))
    folder.skew = 0
    _often(world, commands.archive, folder)
    world.rng.choice([commands.resume, commands.resume, commands.latest])(world, folder)


def stale_pointer(world, folder):
    training.save(world, folder)
    _often(world, commands.archive, folder)
    world.fault("stale_pointer", f"the trainer in {folder} stops moving its pointer")
    folder.moves_pointer = False
    training.save(world, folder, world.rng.randint(2, 3))
    folder.moves_pointer = True
    _goes_on_somewhere(world, folder)


def _goes_on_somewhere(world, folder):
    """After a pass and perhaps retention: in its folder, in an empty one, or on the other host."""
    rng = world.rng
    _often(world, commands.archive, folder)
    for command in rng.sample(
        [commands.prune, commands.expire, commands.latest], rng.randint(0, 2)
    ):
        command(world, folder)
    if (luck := rng.random()) < 0.25:
        world.tell(f"{folder} is gone")
        folder = _delete(world, folder)
    elif luck < 0.5 and world.named:
        folder = _elsewhere(world, folder)
    _start(world, folder)
    training.save(world, folder, rng.randint(0, 2))


def late_rollback(world, folder):
    commands.archive(world, folder)
    world.fault("late_rollback", f"the job in {folder} goes on saving after a rollback")
    commands.rollback(world, folder)
    training.save(world, folder, world.rng.randint(1, 2))
    _goes_on_somewhere(world, folder)


def late_reject(world, folder):
    training.save(world, folder, 2)
    if commands.archive(world, folder).undisturbed:
        world.fault("late_reject", f"the job in {folder} goes on saving after a rejection")
        commands.reject_from(world, folder, folder.start.saves[-1])
        training.save(world, folder, world.rng.randint(1, 2))
        _goes_on_somewhere(world, folder)


def look(world, folder):
    commands.archive(world, folder)
    world.fault("look", "someone restores an old save on a laptop")
    commands.restore_for_a_look(world, folder)
    _goes_on_somewhere(world, folder)


def ignored_save(world, folder):
    """From the outset, or when the job's own launcher starts it again from nothing."""
    rng, truth = world.rng, world.truth
    training.save(world, folder, 2)
    commands.archive(world, folder)
    if not (commands.resume(world, folder) and folder.start.recorded and folder.step > 110):
        return
    given, start = folder.start.parent, folder.start
    if rng.random() < 0.4:
        training.save(world, folder)
        commands.archive(world, folder)
        given = start.saves[-1]
    else:
        start.parent = None
    world.fault("ignored_save", f"the job in {folder} ignores {given}")
    folder.step = 90
    training.save(world, folder, rng.randint(1, 2))
    # Only its time tells a start that nobody recorded from an old save.
    is_dated = given.archived and all(max(save.times) <= world.clock for save in truth.saves)
    folder.start.must_reach = max(given.step, folder.start.must_reach)
    folder.start.has_ignored = folder.start is start or is_dated
    said = commands.run(world, folder).result.out
    if Branches(truth, []).is_held_back(folder.start) and "resume_ignored" not in said:
        world.report([Violation("12 ignoring-unnoticed", "the pass has no such finding")])
    if rng.random() < 0.4 and folder.start.has_ignored:
        commands.accept(world, folder, folder.start.saves[-1])
    _goes_on_somewhere(world, folder)


def stray_mtime(world, folder):
    if save := _a_save(world, folder):
        # Unless the archive can vouch for them, such weights alone look saved over.
        alone = save in world.stored() and world.rng.random() < 0.5
        mtime = world.clock + 365 * DAY
        save.times.add(mtime)
        world.disks.touch(folder, dict(save.weights) if alone else save.files, mtime)
        world.fault("stray_mtime", f"{'the weights' if alone else 'all'} of {save}: a year ahead")


def _rename(world, folder, name):
    if (path := world.disks.path(folder)).exists():
        path.rename(path.with_name(name))
    folder.name, folder.known, folder.known_on = name, False, None


def move(world, folder):
    if world.on_disk(folder):
        name = f"moved{len(world.story)}"
        world.fault("move", f"mv {folder} {name}")
        _rename(world, folder, name)


def swap(world, folder):
    """Another experiment takes the folder's name."""
    if len(world.folders) > 2 or not world.on_disk(folder):
        return
    other = Folder(folder.host, f"next{len(world.story)}", world.new_job())
    world.folders.append(other)
    training.save(world, other, world.rng.randint(1, 3))
    _often(world, commands.archive, other)
    name, old = folder.name, f"old{len(world.story)}"
    world.fault("swap", f"mv {name} {old}; mv {other.name} {name}")
    _rename(world, folder, old)
    _rename(world, other, name)
    _start(world, other)


def _delete(world, folder):
    """Returns the empty place."""
    world.disks.remove(folder, "")
    folder.exists = False
    fresh = Folder(folder.host, folder.name, folder.job, known_on=folder.known_on)
    fresh.place, fresh.launch = folder.place, folder.launch
    world.folders[world.folders.index(folder)] = world.current = fresh
    return fresh


def lost_disk(world, folder):
    _often(world, commands.archive, folder)
    world.fault("lost_disk", f"{folder} is gone")
    _start(world, _delete(world, folder))


def replace(world, folder):
    _often(world, commands.archive, folder)
    fresh = _delete(world, folder)
    fresh.job, fresh.known_on = world.new_job(folder.job.family), None
    fresh.caught_up = folder.caught_up
    fresh.step = world.rng.choice([90, 90, folder.step + 2 * STRIDE])
    world.fault("replace", f"{folder} is deleted, and job {fresh.job.number} starts there")
    training.save(world, fresh, world.rng.randint(1, 3))


def emptied(world, folder):
    """The directory stays, and so do its hidden files."""
    training.save(world, folder)
    commands.archive(world, folder)
    world.disks.remove(folder, *{name_of(path) for path in world.disks.read(folder).files})
    folder.job, folder.start, folder.prepared = world.new_job(folder.job.family), None, False
    folder.job.width = 100 * world.jobs**2
    folder.step = world.rng.choice([90, folder.step + 2 * STRIDE])
    world.fault("emptied", f"rm -rf {folder}/*, and job {folder.job.number} trains another model")
    training.save(world, folder, world.rng.randint(1, 3))
    commands.archive(world, folder)
    commands.expire(world, folder)


def _elsewhere(world, folder):
    """The run's folder on the other host."""
    host = "b" if folder.host == "a" else "a"
    if not any(other.host == host for other in world.folders):
        world.folders.append(Folder(host, RUN, folder.job))
    return next(other for other in world.folders if other.host == host)


def other_host(world, folder):
    """The job goes on elsewhere, and the old host keeps its disk and its passes."""
    if world.rng.random() < 0.9:
        commands.archive(world, folder)
    other = _elsewhere(world, folder)
    world.fault("other_host", f"the job moves from {folder} to {other}")
    by_restore = not world.disks.read(other).mtimes and world.rng.random() < 0.3
    _start(world, other, commands.restore_latest if by_restore else commands.resume)
    training.save(world, other, world.rng.randint(0, 2))
    if world.rng.random() < 0.25:
        commands.archive(world, other)
        for _ in range(3):
            commands.expire(world, other, other.host)
            commands.archive(world, folder)


def backlog(world, folder):
    """A host dies with saves that it has not sent, and sends them after the job has gone on."""
    commands.archive(world, folder)
    training.save(world, folder, world.rng.randint(1, 3))
    other = _elsewhere(world, folder)
    world.fault("backlog", f"{folder} is cut off, and the job moves to {other}")
    _start(world, other)
    training.save(world, other, world.rng.randint(1, 2))
    _often(world, commands.archive, other)
    commands.archive(world, folder)
    _goes_on_somewhere(world, other)


def requeue(world, folder):
    """The same folder, on a shared disk, under another host's name."""
    _often(world, commands.archive, folder)
    folder.host = f"node{len(world.story)}"
    world.fault("requeue", f"the job goes on as {folder}")
    _often(world, commands.resume, folder)
    training.save(world, folder, world.rng.randint(1, 3))
    training.rotate(world, folder)


def two_writers(world, folder):
    commands.archive(world, folder)
    other = _elsewhere(world, folder)
    if world.on_disk(other) or world.rng.random() < 0.5:
        _start(world, other)
    else:
        other.job = world.new_job()
    world.fault("two_writers", f"{folder} and {other} both train")
    evident = not world.truth.registry_lost
    for each in (other, folder, other, folder):
        training.save(world, each)
        evident &= commands.archive(world, each).undisturbed
    world.truth.two_writers = evident
    if "two_writers" not in commands.run(world, other).result.out and evident:
        world.report([Violation("11 two-writers-unnoticed", "the pass has no such finding")])
    commands.expire(world, folder)
    commands.resume(world, world.rng.choice([folder, other]))
    world.truth.two_writers = False


def _lose_record(world, kind, key):
    if world.archive.delete(key):
        world.fault(kind, f"{key} is deleted")
        world.truth.registry_lost = True
        for folder in world.folders:
            folder.known, folder.known_on = False, None
        if world.rng.random() < 0.4:
            _start(world, _delete(world, world.current))
        _often(world, commands.rebuild, world.current)


def lost_registry(world, folder):
    _lose_record(world, "lost_registry", "runs.json")


def lost_format(world, folder):
    _lose_record(world, "lost_format", "ckptflow.json")


def _interrupt(world, folder, how, targets, meanwhile=None):
    """`targets` gives about how many writes each command makes."""
    command = world.rng.choice(list(targets))
    if command in (commands.archive, commands.run):
        training.save(world, folder)
    elif command in (commands.expire, commands.prune):
        training.save(world, folder, 2)
        commands.archive(world, folder)
        if command is commands.expire:
            training.rotate(world, folder)
    elif command is commands.resume and world.stored():
        folder = _delete(world, folder)
        world.tell(f"{folder} is gone")
    trap = Trap(how, world.rng.randrange(targets[command]))
    if command in (commands.archive, commands.expire) and world.rng.random() < 0.4:
        trap = Trap(how, 0, "_meta/manifests/")  # the moment of the commit
    world.interruption = trap, meanwhile
    command(world, folder)
    world.interruption = None
    if command is commands.resume:
        _start(world, folder)


def kill(world, folder):
    c = commands
    targets = {c.archive: 22, c.expire: 18, c.prune: 14, c.resume: 8}
    if world.rng.random() < 0.2:
        targets = {
            c.run: 30,
            c.restore_step: 8,
            c.rollback: 4,
            c.pin: 4,
            c.rebuild: 10,
            c.verify: 6,
        }
    _interrupt(world, folder, signal.SIGKILL, targets)


def _trains_on(world, folder):
    training.save(world, folder)
    training.rotate(world, folder)
    commands.archive(world, folder)


def _takes_over(world, folder):
    if (other := _elsewhere(world, folder)) is not world.paused.folder:
        _start(world, other)
        _trains_on(world, other)


def lost_lease(world, folder):
    c = commands

    def meanwhile():
        for _ in range(world.rng.randint(1, 2)):
            acts = [c.archive, c.expire, c.pin, c.pin, _trains_on, *[_takes_over] * world.named]
            # A paused prune keeps others out of its folder, by a lock that cannot be lost.
            acts += [] if world.paused.prunes else [c.prune, c.resume]
            world.rng.choice(acts)(world, world.current)

    targets = {c.archive: 11, c.expire: 5}
    if world.rng.random() < 0.2:
        targets = {c.run: 12, c.prune: 3, c.verify: 2, c.rebuild: 4}
    _interrupt(world, folder, signal.SIGSTOP, targets, meanwhile)


ANYWHERE = (
    *(kill, lost_lease, overwrite, cut_short, restart, copy_back, clock_ahead, clock_behind),
    *(stray_mtime, move, lost_disk, replace, lost_registry, lost_format),
    *(behind_unseen, late_rollback, late_reject, look, ignored_save, emptied),
)
IN_TRAINER_FOLDERS = (torn, side_file, merged_model, no_optimizer)
WITH_A_NAME = (other_host, two_writers, backlog)
WITHOUT_A_NAME = (swap, requeue)
_KINDS = (*ANYWHERE, *IN_TRAINER_FOLDERS, *WITH_A_NAME, *WITHOUT_A_NAME, stale_pointer)
ALL = {kind.__name__: kind for kind in _KINDS}


def fits(mishap, layout, named):
    if mishap is stale_pointer:
        return bool(layout.pointer)
    if mishap in IN_TRAINER_FOLDERS:
        return layout is HUGGING_FACE
    return mishap not in (WITHOUT_A_NAME if named else WITH_A_NAME)
