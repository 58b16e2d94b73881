import pytest

from tests.simulation.clusters import play


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", range(40))
def test_a_job_on_several_hosts(seed):
    job, error = play(seed)

    assert error is None, (job.cluster.layout.__name__, *job.story)
