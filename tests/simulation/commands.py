"""Each command as a person or a job script would give it, and what it adds to the truth."""

import itertools
import os
import shutil

from tests.simulation import product
from tests.simulation.check_choosing import Choice, check_fetched, printed_save
from tests.simulation.disks import read_folder
from tests.simulation.steps import Call, Rules, Violation
from tests.simulation.training import go_on_from
from tests.simulation.truth import Rollback
from tests.simulation.world import RUN


def _on_folder(world, folder, command, *flags, **options):
    name = ["--name", RUN] * (world.named and command != "latest")
    words = [command, world.disks.path(folder), *name, *flags]
    return world.execute(Call(words, folder.host, folder, **options))


def _run_name(world, folder):
    return next(iter(world.runs_of(folder.job)), RUN)


def _on_run(world, folder, command, *flags, host=None, **options):
    """From the folder's host, or one that has nothing to do with it."""
    host = host or world.rng.choice([folder.host, folder.host, "b"])
    return world.execute(Call([command, _run_name(world, folder), *flags], host, **options))


def _rules(world, expire):
    rng = world.rng
    choices = [{"keep_last": rng.randint(1, 4)}, {"keep_every": rng.choice([25, 35, 50])}]
    choices += [{"keep_best": rng.randint(1, 2)}] * 2 * world.layout.has_metric
    rules = Rules(**rng.choice(choices), min_keep=rng.choice([1, 1, 2]))
    if expire and rng.random() < 0.25 and product.offers("expire", "--grace"):
        return rules._replace(grace=world.grace)
    return rules


def _passed(world, folder, step):
    truth = world.truth
    if step.undisturbed and truth.whole(step.files(step.before)):
        folder.known, folder.known_on = True, folder.host
    runs, was = world.runs_of(folder.job), {key.run for key in step.before.archive.versions}
    if len(runs) > 1 and runs[0] not in was and not (folder.job.lost_trace or truth.rivals):
        folder.job.lost_trace = True
        world.report([Violation("11 run-split", f"job {folder.job.number} is now {runs}")])
    return step


def archive(world, folder):
    return _passed(world, folder, _on_folder(world, folder, "archive"))


def run(world, folder):
    stage = world.rng.choice(["", "prunes", "expires"])
    policy = {stage: _rules(world, stage == "expires"), "as_policy": True} if stage else {}
    return _passed(world, folder, _on_folder(world, folder, "run", "--direct", "--json", **policy))


def check(world, folder):
    _on_folder(world, folder, "check")


def _choose(world, folder, command):
    """In a tie, a person who knows the truth gives one of the commands, and asks again."""
    choice = Choice(world, step := command())
    world.report(choice.check())
    offered = {choice.named(name): words for name, words in choice.answers.items()}
    if not offered or None in offered:
        return step
    true = max(offered, key=lambda save: save.serial)
    words = list(itertools.takewhile(lambda word: word != "--archive", offered[true]))
    answered = world.execute(Call(words, folder.host))
    _note_rollback(world, answered, true.step, None, [true])
    step = command()
    is_to_fetch = true not in choice.on_disk and "To fetch" in step.result.err  # says `latest`
    if printed_save(world.truth, step) is not true and not is_to_fetch:
        world.report([Violation("11 answer-ignored", f"the person said {true}")])
    return step


def latest(world, folder):
    _choose(world, folder, lambda: _on_folder(world, folder, "latest"))


def _start_from(world, folder, command):
    """Returns whether the job may start."""
    step = _choose(world, folder, command)
    if step.result.status == 0:
        saved = printed_save(world.truth, step)
        go_on_from(world, folder, saved, recorded=bool(saved) or world.named)
        folder.known |= bool(saved) and not saved.is_in(step.files(step.before))
        folder.launch = folder.start if step.call.command == "resume" else None
    return step.result.status == 0


def resume(world, folder):
    return _start_from(world, folder, lambda: _on_folder(world, folder, "resume"))


def restore_latest(world, folder):
    """Into an empty folder."""
    words = ["restore", _run_name(world, folder), "--to", world.disks.path(folder)]
    return _start_from(world, folder, lambda: world.execute(Call(words, folder.host, folder)))


def _a_stored_step(world, folder):
    rejected = {save.step for save in world.truth.saves if save.rejected or save.may_be_rejected}
    saves = [s for s in world.stored() if s.job is folder.job and s.step not in rejected]
    # Old ones more often: they are what an expiry is after.
    return world.rng.choice(saves + saves[:2] * 2).step if saves else None


def _note_rollback(world, step, to, folder, targets=None):
    """Even one that failed or was killed may have taken hold."""
    truth = world.truth
    if not targets:
        on_disks = (each.files for each in step.before.disks.values())
        aside = (files for each in step.before.disks.values() for files in each.set_aside())
        held = [*step.before.stored(), *(() if folder else (*on_disks, *aside))]
        targets = [save for save in truth.touched(*held) if save.step == to and save.finished]
    is_sure = set(targets) <= set(world.stored()) and world.jobs == 1 and step.undisturbed
    truth.went_back.append(number := truth.next_number())
    truth.rollbacks.append(Rollback(to, targets, number, truth.commands, folder, is_sure))


def restore_step(world, folder):
    if not (to := _a_stored_step(world, folder)):
        return
    words = ["restore", _run_name(world, folder), "--to", world.disks.path(folder), "--step", to]
    # --force is the user's word that other content may go, archived or not.
    written = world.disks.read(folder).files.items() & world.truth.written.keys()
    stored = {item for files in world.contents.versions.values() for item in files.items()}
    force = world.rng.randint(0, 1) and written <= stored
    step = world.execute(Call(words + ["--force"] * force, folder.host, folder))
    _note_rollback(world, step, to, folder)
    if step.result.status == 0:
        name = os.path.basename(step.result.out.strip())
        world.report(check_fetched(world.truth, step.files(step.after), name, to))
        if saved := printed_save(world.truth, step):
            go_on_from(world, folder, saved, recorded=folder.known or written <= stored)


def _restore_elsewhere(world, folder, host, *flags):
    if not (to := _a_stored_step(world, folder)):
        return
    copy = world.root / f"look{len(world.story)}"
    words = ["restore", _run_name(world, folder), "--to", copy, "--step", to, *flags]
    result = world.execute(Call(words, host)).result
    if result.status == 0:
        name = os.path.basename(result.out.strip())
        world.report(check_fetched(world.truth, read_folder(copy).files, name, to))
    shutil.rmtree(copy, ignore_errors=True)


def restore_copy(world, folder):
    if product.offers("restore", "--copy"):
        _restore_elsewhere(world, folder, folder.host, "--copy")


def restore_for_a_look(world, folder):
    _restore_elsewhere(world, folder, "laptop")


def rollback(world, folder):
    if (to := _a_stored_step(world, folder)) and product.offers("rollback", "--undo"):
        _note_rollback(world, _on_run(world, folder, "rollback", "--step", to), to, None)


def undo(world, folder):
    truth = world.truth
    if truth.rollbacks and product.offers("rollback", "--undo"):
        truth.doubt_rollbacks()
        if _on_run(world, folder, "rollback", "--undo").undisturbed and world.jobs == 1:
            # A folder that was restored into may hold a note of its own.
            truth.rollbacks = [each for each in truth.rollbacks if each.folder]


def reject_from(world, folder, first):
    """The folder's saves have just been archived."""
    step = _on_run(world, folder, "reject", "--from-step", first.step)
    for save in world.truth.saves:
        if save.finished and save.job.family == first.job.family:
            is_named = save.step >= first.step and save.job is first.job
            save.rejected |= is_named and save.archived and step.undisturbed and world.jobs == 1
            save.may_be_rejected |= save.step >= first.step
    for start in world.truth.starts:
        start.rejected |= bool(start.saves) and start.saves[-1].rejected


def accept(world, folder, save):
    _on_run(world, folder, "accept", "--checkpoint", next(iter(save.parts)), host=folder.host)
    save.job.counts_anew = True


def prune(world, folder):
    rules = _rules(world, expire=False)
    _on_folder(world, folder, "prune", *rules.flags(), "--apply", prunes=rules)


def expire(world, folder, host=None):
    rules = _rules(world, expire=True)
    _on_run(world, folder, "expire", *rules.flags(), "--apply", host=host, expires=rules)


def pin(world, folder):
    if to := _a_stored_step(world, folder):
        step = _on_run(world, folder, "pin", "--step", to)
        if step.undisturbed:
            pinned = step.after.archive.pinned - step.before.archive.pinned
            world.truth.pins |= {key: world.truth.versions.get(key) for key in pinned}


def unpin(world, folder):
    truth = world.truth
    pinned = truth.touched(*filter(None, truth.pins.values()))
    if pinned:
        to = world.rng.choice(pinned).step
        truth.pins = {key: files for key, files in truth.pins.items() if str(to) not in key.name}
        _on_run(world, folder, "unpin", "--step", to)


def verify(world, folder):
    world.execute(Call(["verify", *["--deep"] * world.rng.randint(0, 1)], folder.host))


def rebuild(world, folder):
    if world.execute(Call(["rebuild"], folder.host)).undisturbed and not world.paused:
        world.truth.registry_lost = False


def finish(world, folder):
    _on_run(world, folder, "finish")


def status(world, folder):
    _on_run(world, folder, "status")
