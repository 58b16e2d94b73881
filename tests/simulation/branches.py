"""What recorded starts settle, whatever the clocks say: the last branch, and what is rolled back.

Where the product may or may not have learnt something, every possibility is given.
"""

import itertools


class Branches:
    def __init__(self, truth, at_hand):
        self._truth, self._at_hand = truth, at_hand

    def _is_known(self, save):
        return save.archived or save in self._at_hand

    def may_be_held_back(self, start):
        """For having ignored its parent, and not having come as far since."""
        good = (save for save in start.saves if not (save.rejected or save.may_be_rejected))
        steps = [save.step for save in good if self._is_known(save)]
        is_behind = max(steps, default=0) < start.must_reach
        return is_behind and not any(save.job.counts_anew for save in start.saves)

    def is_held_back(self, start):
        is_behind = all(save.step < start.must_reach for save in start.saves)
        is_accepted = any(save.job.counts_anew for save in self._truth.saves)
        return start.has_ignored and is_behind and not is_accepted

    def may_have_saved(self, start):
        return any(save.sightings for save in start.saves) and not self.is_held_back(start)

    def has_saved(self, start):
        return any(map(self._is_known, start.saves)) and not self.may_be_held_back(start)

    def tips(self, jobs):
        """The starts that may be the last one that has saved."""
        for start in reversed(self._truth.starts):
            if self.may_have_saved(start) and start.saves[0].job in jobs:
                yield start
                if self.has_saved(start):
                    return

    def is_settled(self, tip):
        """Whether it is on record, and so is it that all other saves came before its own."""
        job = tip.saves[0].job
        if not tip.recorded or self._truth.rivals or self._truth.registry_lost or job.lost_trace:
            return False
        seen = (save for save in self._truth.saves if save.finished and save.sightings)
        return all(_is_placed(save, tip) for save in seen if save.job.family == job.family)

    def newest_on(self, tip, *, recorded):
        """The good saves at hand on its branch that may be the newest one."""
        for save in recorded_branch(tip) if recorded else tip.saves[-1].ancestry():
            if save in self._at_hand and not save.rejected:
                yield save
                if not save.may_be_rejected:
                    return
        yield None

    def rollbacks_for(self, folder):
        """Those that may hold there, the newest first, and whether one of them surely does."""
        found = []
        for rollback in reversed(self._truth.rollbacks):
            if rollback.folder and rollback.folder.place is not folder.place:
                continue
            later = [start for start in self._truth.starts if start.number > rollback.number]
            jobs = {save.job for save in rollback.targets if not save.job.lost_trace}
            own = (
                s for s in later if s.recorded and self.has_saved(s) and {s.saves[0].job} == jobs
            )
            if not self._truth.rivals and any(own):
                continue
            found.append(rollback)
            if rollback.is_sure and not any(map(self.may_have_saved, later)):
                others = (s for s in self._truth.saves if s.writer is not folder and s.sightings)
                is_news = any(not 0 < save.met <= rollback.at for save in others)
                if rollback.folder is None or (rollback.folder is folder and not is_news):
                    return found, True
        return found, False

    def may_be_given_up(self, save):
        """A rollback came after its start, and the run has since gone on without it."""
        first = save.start  # a launch by hand need not show
        while not first.recorded and first.parent:
            first = first.parent.start
        return any(
            first.number < number < start.number and save not in start.saves[-1].ancestry()
            for number, start in itertools.product(self._truth.went_back, self._truth.starts)
            if self.may_have_saved(start) and start.number > save.start.number
        )


def recorded_branch(tip):
    """Its saves and those that led to them, the newest first, as far as the records go."""
    for save in tip.saves[-1].ancestry():
        yield save
        if not save.start.recorded:
            return


def _is_placed(save, tip):
    """It has a recorded start, or its start had been seen when `tip` was recorded."""
    if save.is_astray:
        return False
    earlier = (other for other in save.start.saves if other.serial <= save.serial)
    return (
        save.start.recorded
        or any(0 < other.met <= tip.at for other in earlier)
        or tip.at in save.sightings
    )
