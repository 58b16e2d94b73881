"""What the gauntlet leaves out: a save that TERM itself sets off, and a store that is down."""

import time

import pytest

from tests.trainers.gauntlet import AFTER_THE_GOOD_SAVE, ALL_STEPS, TRAINERS, Job, kill, status_of

pytestmark = pytest.mark.trainers


@pytest.fixture
def job(start, proxy):
    job = Job(TRAINERS["given"], start)
    job.environment |= {"CKPTFLOW_ARCHIVE": proxy.location, "GAUNTLET_FAULT": "wait"}
    return job


def test_a_save_on_term_loses_no_step(job, unbroken):
    running = job.start(arguments=["--enable_jit_checkpoint"])
    job.wait_for(running, "fault")

    running.process.terminate()

    assert status_of(running) == 0
    job.lose_the_disk()
    assert status_of(job.start(host="b")) == 0
    before, after = job.starts
    assert after
    assert before + after == ALL_STEPS
    assert job.weights == unbroken(job.trainer).weights


def test_the_store_is_down_for_a_minute(job, unbroken, proxy):
    running = job.start()
    job.wait_for(running, "start")
    proxy.inject("reset", times=None)
    job.wait_for(running, "fault")
    time.sleep(60)
    assert "archived checkpoint-4" not in running.output

    proxy.heal()

    running.wait_for("archived checkpoint-4")
    kill(running)
    job.lose_the_disk()
    assert status_of(job.start(host="b")) == 0
    assert job.starts[1:] == [AFTER_THE_GOOD_SAVE]
    assert job.weights == unbroken(job.trainer).weights
