"""The oracle demands no more than three witnesses can tell, and no less."""

import time

import pytest

from tests.simulation.truth import Job, Save, Truth
from tests.simulation.witnesses import Witnesses

PAST, FUTURE = time.time() - 10**6, time.time() + 10**6

# Saves in their true order, as (the pass that met it, step, time), and which may be the newest.
CASES = {
    "all agree": ([(1, 10, PAST), (2, 20, PAST + 600)], [1]),
    "a clock behind": ([(1, 10, PAST), (2, 20, PAST - 600)], [1]),
    "a clock in the future": ([(1, 10, FUTURE), (2, 20, PAST)], [1]),
    "a restart": ([(1, 20, PAST), (2, 10, PAST + 600)], [1]),
    "an old save that arrives late": ([(2, 10, PAST), (1, 20, PAST + 600)], [1]),
    "a restart under a clock behind": ([(1, 20, PAST), (2, 10, PAST - 600)], [0, 1]),
    "together, a restart": ([(1, 20, PAST), (1, 10, PAST + 600)], [0, 1]),
    "together, a clock behind": ([(1, 10, PAST), (1, 20, PAST - 600)], [0, 1]),
    "together, a clock in the future": ([(1, 10, FUTURE), (1, 20, PAST)], [1]),
    "votes in a circle": ([(1, 30, PAST), (2, 10, PAST + 600), (3, 20, PAST - 600)], [0, 1, 2]),
}


@pytest.mark.parametrize(("saves", "expected"), CASES.values(), ids=CASES)
def test_candidates_for_the_newest(saves, expected):
    truth, job = Truth(), Job(1, 1)
    for serial, (met, step, mtime) in enumerate(saves):
        truth.add(Save(serial, job, None, step, 1.0, {}, {mtime}, sightings=[met]))

    assert [save.serial for save in Witnesses(truth).candidates(truth.saves)] == expected
