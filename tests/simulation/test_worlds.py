"""A few worlds on every run of the tests. `make soak` plays a thousand more."""

from collections import Counter

import pytest

from tests.simulation import mishaps, product
from tests.simulation.archives import BUCKET
from tests.simulation.playing import Options, play


@pytest.mark.slow
def test_the_promises_hold_through_every_kind_of_fault(s3_server):
    product.load()
    s3_server.client().create_bucket(Bucket=BUCKET)
    options = Options(steps=8, server=s3_server)
    faults, counts = Counter(), Counter()

    for seed in range(1, len(mishaps.ALL) + 1):  # each has one kind as its main one
        outcome = play(seed, options)
        replay = f"python -m tests.simulation --steps {options.steps} --seed {seed}"
        assert not outcome.violations, "\n".join([*outcome.story, f"To replay it: {replay}"])
        faults.update(outcome.faults)
        counts.update(outcome.counts)

    assert [kind for kind in mishaps.ALL if not faults[kind]] == []
    # A product that deletes nothing and refuses everything would break no promise.
    for work in ("versions expired", "saves taken", "saves fetched", "worlds on MinIO"):
        assert counts[work], work
    assert counts["choices with one right answer"] >= len(mishaps.ALL)


def test_they_hold_in_a_few_worlds():
    product.load()

    outcomes = [play(seed, Options(steps=8)) for seed in range(1, 7)]

    assert [each.story for each in outcomes if each.violations] == []


@pytest.mark.slow
def test_they_hold_for_saves_that_share_compressed_tensors(thorough):
    product.load()
    options = Options(steps=12, only=("kill", "lost_lease"), compress=True)

    outcomes = [play(seed, options) for seed in range(1, 13 if thorough else 3)]

    assert [each.story for each in outcomes if each.violations] == []
    assert any(each.counts["versions expired"] for each in outcomes)


RARE = [7026, 7029, 7031, 7054, 7061, 7084, 7085, 7087, 7105, 7125, 100053, 100063, 100009, 100029]
RARE += [100101, 200005, 200013, 200136, 200182, 200222, 200325, 200328, 200405, 200468, 200499]
RARE += [200575, 200725, 200778, 200786, 300154, 300296, 300354, 300393, 300541, 300610, 300620]
RARE += [300704, 300746, 300908, 301022, 301142, 301286, 301444, 400102, 400162, 500068]


@pytest.mark.slow
@pytest.mark.parametrize("seed", RARE)
def test_worlds_with_rare_coincidences(seed):
    product.load()

    outcome = play(seed, Options())

    assert not outcome.violations, "\n".join(outcome.story)
