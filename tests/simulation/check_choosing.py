"""Promises 11 to 13 for `resume`, `latest` and `restore`: the right save, and said aloud."""

import os
import re
import shlex
import time

from tests.simulation.branches import Branches
from tests.simulation.steps import Violation
from tests.simulation.witnesses import Witnesses


def printed_save(truth, step):
    """The save that lies whole at the printed path, if any."""
    name = os.path.basename(step.result.out.strip())
    return next((s for s in truth.whole(step.files(step.after)) if name in s.parts), None)


class Choice:
    """What one command had to choose from, and what it was bound to."""

    def __init__(self, world, step):
        self.world, self.truth, self.step = world, world.truth, step
        self.order, self.now = Witnesses(self.truth), time.time()
        self.command, self.folder = step.call.command, step.call.folder
        self.files = step.files(step.before)
        aside = step.before.disks[self.folder].set_aside() if self.command == "resume" else []
        self.on_disk = self.truth.whole(self.files, *aside)
        self.stored = self.truth.whole(*step.before.stored())
        at_hand = self._at_hand()
        self.branches = Branches(self.truth, at_hand)
        good = [save for save in at_hand if not save.rejected]
        self.due = [save for save in good if not self.branches.is_held_back(save.start)]
        # Those that the product has no reason to pass over.
        self.sure = [
            save
            for save in self.due
            if not (save.may_be_rejected or self.branches.may_be_held_back(save.start))
        ]
        self.tips = list(self.branches.tips({save.job for save in at_hand}))
        self.rollbacks, is_bound = self.branches.rollbacks_for(self.folder)
        is_blind = self.truth.rivals or self.truth.registry_lost or self.folder.job.lost_trace
        is_there = all(set(each.targets) <= set(self.sure) for each in self.rollbacks)
        self.is_rolled_back = is_bound and is_there and not is_blind
        self.answers = _answers_to_a_tie(step.result)

    def _at_hand(self):
        """The saves that the product must know to be this folder's, and to be at hand."""
        truth, folder = self.truth, self.folder
        own = [save for save in self.on_disk if save.job is folder.job]
        if truth.rivals:
            return [save for save in own if save.writer is folder]
        if self.command == "latest" or folder.job.lost_trace:
            return own
        if self.files:
            return own + [s for s in self.stored if s.job is folder.job and s not in own]
        if self.world.named:
            return self.stored
        if self.command == "resume" and folder.known_on == folder.host:
            return [save for save in self.stored if save.job is folder.job]
        return []

    def check(self):
        result = self.step.result
        if isinstance(result.status, str):
            return
        if self.answers:
            yield from self._needless_tie()
        elif result.status:
            is_lost = self.truth.registry_lost or self._is_the_newest_job_lost()
            if self.sure and not (is_lost or self._has_to_fetch_a_target()):
                yield Violation("10 refused", f"{self.sure[-1]} was there to resume from")
        elif not result.out.strip():
            yield from self._from_scratch()
        elif chosen := printed_save(self.truth, self.step):
            wrong = list(self._wrong(chosen))
            yield from wrong or self._unsaid(chosen)
            yield from self._found_instead(chosen) if self.command == "resume" else ()
        else:
            yield Violation(
                "11 not-a-whole-save", f"no trainer wrote {result.out.strip()} as it is"
            )

    def _found_instead(self, chosen):
        """By a trainer that takes the highest step, even of a save that is cut short."""
        for save in self.truth.touched(self.step.files(self.step.after)):
            if save.step > chosen.step and not self.step.late:
                yield Violation("13 another-save-found", f"{save} lies beside {chosen}")

    def _has_to_fetch_a_target(self):
        """`latest` fetches nothing, and what lies there may have been given up."""
        absent = (s for each in self.rollbacks for s in each.targets if s not in self.on_disk)
        return self.command == "latest" and any(absent) and "To fetch" in self.step.result.err

    def _is_the_newest_job_lost(self):
        """Then an empty folder must not be given the weights of the unrelated job before it."""
        seen = [save for save in self.truth.saves if save.finished and save.sightings]
        return not self.files and all(save.job is not seen[-1].job for save in self.stored)

    def _from_scratch(self):
        by_name = self.stored if self.world.named else []
        if there := self.due or by_name or self.truth.touched(self.files):
            yield Violation("12 from-scratch", f"{there[-1]} was there")
        elif "starting from scratch" not in self.step.result.err:
            yield Violation("12 silent", "resume did not say that it starts from scratch")

    def _may_be_rolled_back_to(self, chosen):
        newest = self.order.candidates(self.due)
        for rollback in self.rollbacks:
            jobs = {save.job for save in rollback.targets}
            if newest and all(
                s.job not in jobs and s.start.number > rollback.number for s in newest
            ):
                continue  # another job has taken the run's place
            starts = (save.start for save in self.due if save.start.recorded)
            is_given_up = all(start.number < rollback.number for start in starts)
            if self.truth.rivals and is_given_up and chosen.start.number > rollback.number:
                return True  # it holds against this folder's job, and the other has gone on from it
            is_missing = not set(rollback.targets) <= set(self.sure)
            may_be_before = chosen.step <= rollback.step or chosen.job.counts_anew
            if chosen in rollback.targets or (is_missing and may_be_before):
                return True
        return False

    def _pointed_at(self):
        """The save that a pointer file names, unless the run has left it behind."""
        pointer = self.world.layout.pointer
        name = self.files.get(pointer, b"").decode().strip()
        if not (named := next((save for save in self.on_disk[::-1] if name in save.parts), None)):
            return None
        written_at = self._pointer_time()
        later = [save for save in self.truth.saves[named.serial :] if save.finished]
        later = [s for s in later if (s.archived or s in self.due) and named in s.ancestry()]
        later = [s for s in later if not (s.rejected or s.may_be_rejected or s.is_astray)]
        untouched = {s.step for s in later if all(written_at < at <= self.now for at in s.times)}
        is_elsewhere = any(
            save.writer is not self.folder and save.serial > self.folder.caught_up
            for save in self.due
            if self.order.candidates(self.due) == [save]
        )
        is_left = len(untouched) >= 2 and not self.rollbacks
        return None if is_left or is_elsewhere or named.rejected else named

    def _pointer_settles(self, pair):
        """Not if, by their times, two saves have left it untouched."""
        if self._pointed_at() not in pair:
            return False
        seen = (save for save in self.truth.saves if save.finished and save.sightings)
        return sum(max(save.times) > self._pointer_time() for save in seen) < 2

    def _pointer_time(self):
        return self.step.before.disks[self.folder].mtimes[self.world.layout.pointer] / 1e9

    def _by_the_records(self):
        """The saves that can be right, if starts were recorded for all that matters."""
        if not all(map(self.branches.is_settled, self.tips)):
            return []
        right = [save for tip in self.tips for save in self.branches.newest_on(tip, recorded=True)]
        return [] if None in right else list(dict.fromkeys(right))

    def _is_true(self, chosen):
        """Once rivals are no longer evident, the other folder's branch may be the run's."""
        is_open = self.truth.rivals and not self.truth.two_writers
        branches = Branches(self.truth, self.on_disk + self.stored) if is_open else self.branches
        return any(chosen in branches.newest_on(tip, recorded=False) for tip in self.tips)

    def _wrong(self, chosen):
        counts = self.world.counts
        if chosen.rejected and not (self.truth.registry_lost or chosen.job.lost_trace):
            yield Violation("11 rejected-chosen", str(chosen))
        elif self.is_rolled_back:
            counts["choices with one right answer"] += len(self.rollbacks) == 1
            if chosen.step not in {each.step for each in self.rollbacks}:
                step = self.rollbacks[0].step
                yield Violation("11 rollback-ignored", f"{chosen}, not step {step}")
        elif self._may_be_rolled_back_to(chosen):
            return
        elif self.branches.is_held_back(chosen.start) and self.sure and not self.truth.rivals:
            yield Violation("11 ignoring-job-chosen", f"{chosen}, not {self.sure[-1]}")
        elif chosen is self._pointed_at():
            return
        elif self._is_foreign(chosen):
            yield Violation("11 another-jobs-weights", f"{chosen} in {self.folder}")
        elif (right := self._by_the_records()) and chosen.job is right[0].job:
            counts["choices with one right answer"] += len(right) == 1
            counts["choices by recorded starts"] += 1
            if chosen not in right:
                yield Violation("11 off-the-branch", f"{chosen}, not {_either(right)}")
        elif tie := self._sure_tie():
            yield Violation("11 tie-unasked", f"{chosen}, though it is {_either(tie)}")
        else:
            right = self.order.candidates(self.sure)
            counts["choices with one right answer"] += len(right) == 1
            may_be = all(self.order.may_follow(chosen, save) for save in self.sure)
            if not (may_be or self._is_true(chosen)):
                yield Violation("11 wrong-save", f"{chosen}, not {_either(right)}")

    def _sure_tie(self):
        """The highest step is not the newest file, in the last saves that were seen together."""
        truth, last = self.truth, self.sure[-1:]
        if not last or truth.went_back or truth.rivals or self.world.layout.pointer:
            return None
        seen = [save for save in truth.saves if save.sightings]
        batch = [save for save in seen if self.order.arrival(save, last[0]) != {-1}]
        if not batch or any(s not in self.sure or len(s.times) > 1 for s in batch):
            return None
        higher = max(batch, key=lambda save: save.step)
        newer = max(batch, key=lambda save: max(save.times))
        earlier = (save for save in seen if save not in batch)
        is_last = all(self.order.surely_after(newer, save) for save in earlier)
        return (higher, newer) if is_last and self.order.are_tied(higher, newer) else None

    def named(self, name):
        namesakes = (save for save in [*self.stored, *self.on_disk] if name in save.parts)
        return max(namesakes, key=lambda save: save.serial, default=None)

    def _needless_tie(self):
        self.world.counts["ties"] += 1
        pair = [self.named(name) for name in self.answers]
        if self.step.result.status != 3 or len(pair) != 2 or None in pair:
            yield Violation("12 tie-without-answers", f"it offers {_either(self.answers)}")
            return
        newer, higher = sorted(pair, key=lambda save: save.step)
        is_past = any(all(self.order.surely_after(s, each) for each in pair) for s in self.sure)
        is_settled = self.is_rolled_back or self._by_the_records() or self._pointer_settles(pair)
        if is_past or is_settled or not self.order.may_be_tied(higher, newer):
            yield Violation("11 needless-tie", f"it asks whether {_either(pair)}")

    def _is_foreign(self, chosen):
        folder = self.folder
        if not self.on_disk:
            return False
        if self.truth.two_writers:
            return chosen.writer is not folder
        if chosen.job in {save.job for save in self.on_disk}:
            return False
        if not self.world.named:
            return True
        # --name joins a folder to whatever the run saves next, but a stranger starts with its own.
        is_newer = chosen.serial > self.on_disk[-1].serial
        has_joined = folder.prepared or folder.known or self.on_disk[-1].archived
        return bool(folder.job.replaces) and not (has_joined and is_newer)

    def _is_not_the_newest(self, chosen):
        return chosen not in self.order.candidates(self.due) and not self._is_true(chosen)

    def _unsaid(self, chosen):
        said = self.step.result.err
        if self.command == "resume":
            if not _names(said, chosen) or self.world.archive.location not in said:
                yield Violation("12 silent", f"resume did not name {chosen} and the archive")
            elif (
                self.is_rolled_back
                and self._is_not_the_newest(chosen)
                and "roll" not in said.lower()
            ):
                yield Violation("12 silent-rollback", "resume did not mention the rollback")
        if self.command == "restore" or self.truth.rivals or self.truth.rollbacks:
            return
        newer = [
            save
            for save in {*self.due, *self.truth.touched(self.files)}
            if save.job is chosen.job and save.serial > chosen.serial
            if save.step > chosen.step
            or (save in self.due and self.order.speak_for(save, [chosen]))
        ]
        later = [save for save in self.stored if save.serial > chosen.serial]
        if newer and not any(_names(said, save) for save in newer + later):
            newest = max(newer, key=lambda save: save.serial)
            yield Violation("12 silent-step-back", f"{chosen}, and no word of {newest}")


def _answers_to_a_tie(result):
    """The words of each command that it offers, by the name of the save."""
    offered = re.findall(r"To go on from (\S+): ckptflow (.+)", result.err) if result.status else []
    return {name: shlex.split(line) for name, line in offered}


def _either(saves):
    return " or ".join(map(str, saves))


def _names(text, save):
    return any(name in text for name in save.parts)


def check_fetched(truth, files, name, wanted_step):
    """What `restore --step` printed is some archived version of that step, and all of it."""
    fetched = {path: data for path, data in files.items() if path.partition("/")[0] == name}
    saves = truth.touched(fetched)
    # A side file that was added to the folder, and not archived yet, stays where it is.
    bare = {path: data for path, data in fetched.items() if not path.endswith("/eval_results.json")}
    is_a_version = fetched in truth.versions.values() or bare in truth.versions.values()
    if not is_a_version or {save.step for save in saves} != {wanted_step}:
        yield Violation("4 restored-other-bytes", f"{name} is no version of step {wanted_step}")
