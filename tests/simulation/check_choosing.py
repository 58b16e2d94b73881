"""Promises 11 to 13 for `resume`, `latest` and `restore`: the right save, and said aloud."""

import os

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
        self.order = Witnesses(self.truth)
        self.command, self.folder = step.call.command, step.call.folder
        self.files = step.files(step.before)
        aside = step.before.disks[self.folder].set_aside() if self.command == "resume" else []
        self.on_disk = self.truth.whole(self.files, *aside)
        self.stored = self.truth.whole(*step.before.stored())
        self.due = self._due()

    def _due(self):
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
        if result.status:
            if self.due and not (self.truth.registry_lost or self._is_the_newest_job_lost()):
                yield Violation("10 refused", f"{self.due[-1]} was there to resume from")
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

    def _bound_rollback(self):
        rollback = self.truth.binding_rollback
        if not rollback or self.truth.rivals or self.truth.registry_lost:
            return None
        if self.folder.job.lost_trace or not set(rollback.targets) <= set(self.due):
            return None
        alone = self.world.folders == [self.folder] and rollback.folder is None
        return rollback if alone or rollback.folder is self.folder or not self.files else None

    def _may_be_rolled_back_to(self, chosen):
        newest = self.order.candidates(self.due)
        return any(
            chosen in rollback.targets
            and not (newest and all(save.serial > rollback.newest for save in newest))
            for rollback in self.truth.rollbacks
        )

    def _is_pointed_at(self, chosen):
        """A pointer file wins, unless the run has since saved in another folder."""
        named = self.files.get(self.world.layout.pointer, b"").decode().strip()
        return named in chosen.parts and not any(
            save.writer is not self.folder and save.serial > self.folder.caught_up
            for save in self.due
            if self.order.candidates(self.due) == [save]
        )

    def _wrong(self, chosen):
        if rollback := self._bound_rollback():
            self.world.counts["choices with one right answer"] += 1
            if chosen.step != rollback.step:
                yield Violation("11 rollback-ignored", f"{chosen}, not step {rollback.step}")
            return
        if self._may_be_rolled_back_to(chosen) or self._is_pointed_at(chosen):
            return
        right = self.order.candidates(self.due)
        self.world.counts["choices with one right answer"] += len(right) == 1
        if self._is_foreign(chosen):
            yield Violation("11 another-jobs-weights", f"{chosen} in {self.folder}")
        elif not all(self.order.may_follow(chosen, save) for save in self.due):
            yield Violation("11 wrong-save", f"{chosen}, not {' or '.join(map(str, right))}")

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
        return bool(folder.job.replaces) and not ((folder.prepared or folder.known) and is_newer)

    def _is_held_back(self, chosen):
        return self._bound_rollback() and chosen not in self.order.candidates(self.due)

    def _unsaid(self, chosen):
        said = self.step.result.err
        if self.command == "resume":
            if not _names(said, chosen) or self.world.archive.location not in said:
                yield Violation("12 silent", f"resume did not name {chosen} and the archive")
            elif self._is_held_back(chosen) and "roll" not in said.lower():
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
        if newer and not any(_names(said, save) for save in newer):
            newest = max(newer, key=lambda save: save.serial)
            yield Violation("12 silent-step-back", f"{chosen}, and no word of {newest}")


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
