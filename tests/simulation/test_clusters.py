import pytest

from tests.simulation.clusters import Job


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 100))]
)
def test_a_job_on_several_hosts(seed):
    job = Job(seed)
    try:
        job.play(steps=25)
    finally:
        print(job.cluster.layout.__name__, *job.story, job.faults, sep="\n")
