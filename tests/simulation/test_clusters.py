import pytest

from tests.simulation.clusters import Job
from tests.simulation.product import short_waits

QUICK = (1, 7)  # in 7, a host that was replaced sends its part three starts later


@pytest.mark.parametrize(
    "seed", [s if s in QUICK else pytest.param(s, marks=pytest.mark.slow) for s in range(100)]
)
def test_a_job_on_several_hosts(seed):
    job = Job(seed)
    try:
        with short_waits():
            job.play(steps=25)
    finally:
        print(job.cluster.layout.__name__, *job.story, job.faults, sep="\n")
