"""Promises 10 and 11 for deletions: which saves have to stay, on a disk and in the archive."""

from tests.simulation.branches import Branches, recorded_branch
from tests.simulation.steps import Rules, Violation
from tests.simulation.witnesses import Witnesses


def check_keeping(truth, step):
    order = Witnesses(truth)
    yield from _in_the_archive(truth, order, step)
    if step.call.prunes:
        yield from _on_the_disk(truth, order, step)


def _in_the_archive(truth, order, step):
    before, after = step.before.archive.versions, step.after.archive.versions
    gone = before.keys() - after.keys() - step.after.archive.unsound.keys()
    if not gone:
        return
    rules = step.call.expires
    if not rules and not truth.expiry_unfinished:
        yield Violation("11 deleted-unasked", f"{step.call.command} took {_some(gone)}")
    if rules and rules.grace == "1h" and not truth.expiry_unfinished:
        yield Violation("11 no-grace", f"{_some(gone)} went before the time was up")
    if truth.two_writers:
        yield Violation("11 expired-under-two-writers", _some(gone))
    for key in sorted(gone & truth.pins.keys()):
        if not any(before[key].items() <= files.items() for files in after.values()):
            yield Violation("10 pinned-lost", f"{key} left the archive")
    for save in truth.whole(*before.values()):
        if not save.is_in(*after.values()):
            runs = {key.run for key, files in before.items() if save in truth.touched(files)}
            held, left = (
                [files for key, files in each.items() if key.run in runs]
                for each in (before | after, after)
            )
            # What an interrupted expiry began was decided by other rules, or in another archive.
            in_force = rules if rules and not (step.late or truth.expiry_unfinished) else Rules()
            yield from _lost(truth, order, step, save, held, left, in_force, "the archive")


def _on_the_disk(truth, order, step):
    listings = (view.disks[step.call.folder] for view in (step.before, step.after))
    before, after = ([each.files, *each.set_aside()] for each in listings)
    for save in truth.whole(*before):
        if not save.is_in(*after):
            rules = Rules() if step.late else step.call.prunes
            yield from _lost(truth, order, step, save, before + after, after, rules, "the disk")


def _lost(truth, order, step, save, held, left, rules, place):
    """`save` was whole in `held` and is not in `left`."""
    remains = truth.touched(*left)
    if save in remains and step.undisturbed and not truth.expiry_unfinished:
        yield Violation("10 save-torn-apart", f"only a part of {save} is left in {place}")
    branches = Branches(truth, whole := truth.whole(*held))
    rollbacks, is_bound = branches.rollbacks_for(save.writer)
    if is_bound and [each.targets for each in rollbacks] == [[save]] and place == "the archive":
        yield Violation("10 rollback-target-lost", f"{save} left {place}")
    if any(_saved_over(save, other) for other in truth.whole(*left)):
        return  # they may count as versions of one save
    others = [other for other in truth.touched(*held) if other is not save]
    if _is_recent_on_the_branch(branches, save, others, whole, rules):
        yield Violation("11 branch-lost", f"{save} left {place}")
    elif why := _why_it_stays(order, branches, save, others, whole, rules, place):
        yield Violation(why, f"{save} left {place}")
    elif rules.keep_every and (stride := save.step // rules.keep_every) and place == "the archive":
        first = min(other.step for other in truth.saves if other.job is save.job and other.arrived)
        covered = {first // rules.keep_every} | {s.step // rules.keep_every for s in remains}
        if stride not in covered:
            yield Violation("11 stride-emptied", f"{save} was the last of its stride in {place}")


def _saved_over(save, other):
    return other.job is save.job and other.step == save.step and other.serial > save.serial


def _is_recent_on_the_branch(branches, save, others, whole, rules):
    def recent(tip):
        """`keep_last` counts a save that has lost its optimizer too."""
        held = [s for s in recorded_branch(tip) if s in (save, *others) and not s.rejected]
        return held[: rules.keep_last] + [each for each in held if each in whole][: rules.min_keep]

    tips = list(branches.tips({save.job}))
    return bool(tips) and all(branches.is_settled(tip) and save in recent(tip) for tip in tips)


def _why_it_stays(order, branches, save, others, whole, rules, place):
    own = [o for o in others if place == "the disk" or save not in (o.job.replaces or ())]
    whose = "" if own == others else "-of-replaced-run"
    good = [other for other in own if other in whole and (save.rejected or not other.rejected)]
    if not branches.may_be_given_up(save):
        if all(save.serial > other.serial for other in good) and order.speak_for(save, good):
            return f"10 last-good-lost{whose}"
        if all(order.outvotes(save, other) for other in good):
            return "11 other-candidate-lost"
        later = sum(order.may_follow(other, save) for other in others)
        if later < max(rules.keep_last, rules.min_keep):
            return "11 recent-lost"
    if sum(other.loss < save.loss for other in others) < rules.keep_best:
        return "11 best-lost"
    if rules.keep_best and all(save.loss < other.loss for other in own):
        return f"11 best-lost{whose}"
    return None


def _some(keys):
    return ", ".join(map(str, sorted(keys)))
