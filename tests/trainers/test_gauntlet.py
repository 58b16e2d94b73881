"""Ordinary scripts meet each fault under `exec`, and end with the weights of an unbroken run."""

from itertools import product

import pytest

from tests.trainers.gauntlet import (
    AFTER_THE_GOOD_SAVE,
    DISKS,
    FAULTS,
    KERAS_IN_ONE_FOLDER,
    TRAINERS,
    Job,
    kill,
    status_of,
)

pytestmark = pytest.mark.trainers

IN_THE_SCRIPT = {"kill": "wait", "midsave": "cut", "term": "wait", "nan": "nan", "hang": "hang"}
CASES = [case for case in product(TRAINERS, FAULTS, DISKS) if TRAINERS[case[0]].meets(case[1])]


@pytest.mark.parametrize(("trainer", "fault", "disk"), CASES)
def test_the_job_survives(trainer, fault, disk, start, unbroken):
    survive(TRAINERS[trainer], fault, disk, start, unbroken)


@pytest.mark.parametrize("disk", DISKS)
def test_keras_in_one_folder_survives_a_nan(disk, start, unbroken):
    survive(KERAS_IN_ONE_FOLDER, "nan", disk, start, unbroken)


def survive(trainer, fault, disk, start, unbroken):
    job, (weights, seconds) = Job(trainer, start), unbroken(trainer)
    patience = 30 + round(2 * seconds)  # a start on a busy machine must not look like a hang
    job.environment |= {"GAUNTLET_FAULT": IN_THE_SCRIPT[fault], "GAUNTLET_PATIENCE": str(patience)}
    heals = fault in ("nan", "hang")
    flags = ["--save-timeout", f"{patience}s"] if fault == "hang" else []

    running = job.start(*flags, *(["--restarts", "1"] if heals and disk == "same" else []))
    needs_the_archive = fault in ("midsave", "nan") or (fault, disk) == ("kill", "empty")
    job.wait_for_the_good_save(running, archived=needs_the_archive)
    job.let_the_fault_come()
    job.wait_for(running, "fault")
    if fault == "term":
        running.process.terminate()
        status_of(running)
    elif not heals:
        kill(running)
    elif disk == "empty":
        assert status_of(running) == 3

    if disk == "empty":
        job.lose_the_disk()
        running = job.start(host="b")
    elif not heals:
        running = job.start()

    outcome = {"status": status_of(running), "restarts": job.starts[1:], "weights": job.weights}
    assert outcome == {"status": 0, "restarts": [AFTER_THE_GOOD_SAVE], "weights": weights}
