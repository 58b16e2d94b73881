"""Planted pauses and resets in seeded histories, found by the real suite."""

import math
import random

import pytest

from ckptflow.expectations.runner import judge
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.versions import Place, Presence, Version
from ckptflow.rules.judges import findings_of
from ckptflow.settings import Settings
from tests.lineage.builders import arrange


def history(saves):
    return arrange(
        [
            Version(
                str(n),
                Checkpoint(f"ckpt-{step}", "tensorflow", "ckpt", step, position=n, listed=True),
                "listed",
                (Presence(Place("host", "/run"), False),),
                time,
                "recorded",
            )
            for n, (step, time) in enumerate(saves)
        ]
    )


def simulate(rng):
    """A history with jitter, drift, cadence changes and thinning, and what was planted in it."""
    cadence = math.exp(rng.uniform(math.log(30), math.log(10_000)))
    stride, jitter = rng.choice([1, 100, 500, 2000]), rng.choice([0.01, 0.05, 0.1, 0.2])
    drift, thinning = rng.uniform(-0.004, 0.004), rng.choice([0, 0, 0.3])
    saves, planted, step, time, calm = [], set(), 0, 1.7e9, 0
    for _ in range(rng.randint(20, 200)):
        calm, step, cadence = calm + 1, step + stride, cadence * (1 + drift)
        event = rng.random() if calm > 8 else 1
        if 0.06 < event < 0.08:
            cadence, calm = cadence * rng.choice([0.3, 0.5, 2, 3]), 0
        time += cadence * rng.uniform(1 - jitter, 1 + jitter)
        if event < 0.045:
            time += max(900, cadence * rng.uniform(1.5, 40))
            planted.add(("timestamp_gap", str(len(saves))))
            calm = 6
        elif event < 0.06 and saves[-1][0] > stride:
            step, time, calm = stride * rng.randint(1, saves[-1][0] // stride - 1), time + 5000, 0
            planted.add(("step_reset", str(len(saves))))
        elif calm > 1 and rng.random() < thinning:
            calm -= 1
            continue
        saves.append((step, time))
    return history(saves), planted


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_precision_and_recall(seed):
    rng = random.Random(seed)
    simulated = [simulate(rng) for _ in range(400)]

    findings, errors = judge([("run", rows) for rows, _ in simulated], Settings())

    assert errors == []
    for kind in ("timestamp_gap", "step_reset"):
        planted = {(n, v) for n, (_, each) in enumerate(simulated) for k, v in each if k == kind}
        found = {(n, f.version) for n, each in enumerate(findings) for f in each if f.kind == kind}
        right = len(planted & found)
        print(kind, len(planted), f"precision {right / len(found)} recall {right / len(planted)}")
        assert len(planted) > 300
        assert right / len(found) >= 0.98
        assert right / len(planted) >= 0.98


def from_intervals(*intervals):
    """Each is seconds, or seconds and the steps that they covered."""
    saves = [(100, 1.7e9)]
    for each in intervals:
        seconds, steps = each if isinstance(each, tuple) else (each, 100)
        saves.append((saves[-1][0] + steps, saves[-1][1] + seconds))
    return history(saves)


STEADY = [1000] * 6


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        ([*STEADY, 1500, *STEADY], []),  # under ten minutes too long
        ([*STEADY, 5000, 20000, *STEADY], [("timestamp_gap", 7), ("timestamp_gap", 8)]),
        ([*STEADY, 9000], [("timestamp_gap", 7)]),
        ([9000, *STEADY], [("timestamp_gap", 1)]),
        ([1000, 9000], [("timestamp_gap", 2)]),
        ([*STEADY, (10000, 1000), *STEADY], []),  # thinned
        ([*STEADY, (1000, 20), *STEADY], [("off_cadence", 7)]),  # saved by the clock
        ([*STEADY, *[3000] * 6], [("cadence_change", 7)]),
        ([*STEADY, (9000, -500), *STEADY], [("step_reset", 7)]),
        ([*STEADY, -5000, 7000, *STEADY], [("timestamp_backwards", 7)]),
        ([*STEADY, (500, 50), (500, 50), *STEADY], [("off_cadence", 7)]),
        ([], []),
    ],
)
def test_shapes(intervals, expected):
    [findings], _ = judge([("run", from_intervals(*intervals))], Settings())

    assert findings_of([from_intervals(*intervals)], Settings().thresholds) == [findings]
    assert sorted((finding.kind, int(finding.version)) for finding in findings) == expected
