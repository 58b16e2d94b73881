"""What a product can know of the order of saves that no start covers: arrival, step and time.

Two of them win. For saves that arrive together, step against time is a tie.
Each witness gives the set of the votes that it may have cast: 1 if the first save is the later
one, -1 if the second is, 0 for neither. Nothing is demanded unless every possibility agrees.
"""

import itertools
import time

_SAME_TIME = 3  # seconds; closer mtimes may be taken for a copy's


def _sign(number):
    return (number > 0) - (number < 0)


class Witnesses:
    def __init__(self, truth):
        self._unfinished = truth.unfinished
        self._seen = [save for save in truth.saves if save.finished and save.sightings]
        self._now = time.time()
        self._reach = {}

    def arrival(self, a, b):
        def can_be_first(first, at, second):
            return at not in second.sightings or at in self._unfinished

        return {
            _sign(i - j)
            for i, j in itertools.product(a.sightings, b.sightings)
            if i == j or (can_be_first(a, i, b) if i < j else can_be_first(b, j, a))
        } or {-1, 0, 1}

    def step(self, a, b):
        return {_sign(a.step - b.step)}

    def time(self, a, b):
        votes = set()
        for mine, theirs in itertools.product(a.times, b.times):
            if abs(mine - theirs) < _SAME_TIME:
                return {-1, 0, 1}
            votes |= {_sign(mine - theirs), *[0] * (max(mine, theirs) > self._now)}
        return votes

    def outvotes(self, a, b):
        """Whether `a` is the later one by the witnesses, whatever the truth."""
        [step] = self.step(a, b)
        for arrival, clock in itertools.product(self.arrival(a, b), self.time(a, b)):
            if not arrival and clock and max(*a.times, *b.times) > self._now:
                continue  # seen together, a time in the future decides nothing
            if arrival + step + clock <= 0:
                return False
        return True

    def may_be_tied(self, higher, newer):
        is_plain = (
            max(*higher.times, *newer.times) <= self._now or len(higher.times | newer.times) > 2
        )
        return (
            higher.step > newer.step
            and 0 in self.arrival(higher, newer)
            and 1 in self.time(newer, higher)
            and is_plain
        )

    def are_tied(self, higher, newer):
        is_together = self.arrival(higher, newer) == {0} and higher.writer is newer.writer
        return is_together and higher.step > newer.step and self.time(newer, higher) == {1}

    def surely_after(self, a, b):
        return a.serial > b.serial and self.outvotes(a, b)

    def may_follow(self, a, b):
        """Votes can go round in a circle, so a chain through any other saves will do."""
        if a not in self._reach:
            found, pending = {a}, [a]
            while pending:
                save = pending.pop()
                more = [s for s in self._seen if s not in found and not self.surely_after(s, save)]
                found.update(more)
                pending += more
            self._reach[a] = found
        return b in self._reach[a] or not self.surely_after(b, a)

    def candidates(self, saves):
        """Those that may be taken for the newest."""
        return [a for a in saves if all(self.may_follow(a, b) for b in saves)]

    def speak_for(self, a, others):
        """Whether the order of some one witness puts `a` after the other candidates."""
        rivals = [b for b in self.candidates([a, *others]) if b is not a]

        def prefers(witness, b):
            votes = witness(a, b)
            return votes == {1} or (-1 not in votes and self.outvotes(a, b))

        witnesses = (self.arrival, self.step, self.time)
        return any(all(prefers(witness, b) for b in rivals) for witness in witnesses)
