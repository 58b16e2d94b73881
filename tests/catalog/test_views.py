from datetime import UTC, datetime

import pytest
from pytest import approx

from ckptflow import catalog
from tests.catalog.catalogs import HOUR, START, finding, saves, write_run


@pytest.fixture
def summary(folder):
    def of(versions, findings=()):
        (row,) = (
            catalog.open(write_run(folder, "run", versions, findings)).table("runs").to_pylist()
        )
        return row

    return of


def test_the_sample_lost_a_third_of_its_time(sample):
    opened = catalog.open(sample)
    (run,) = opened.sql("FROM runs WHERE run = 'tf-state'").to_pylist()
    assert (run["attempts"], run["pauses"], run["latest_step"]) == (2, 3, 17000)
    assert run["lost_hours"] == approx(23.5, abs=0.05)
    assert run["elapsed_hours"] == approx(68.5, abs=0.05)
    assert run["goodput"] == approx(0.66, abs=0.005)
    assert run["cadence_seconds"] == approx(1738, abs=5)
    assert (run["discarded_steps"], run["discarded_hours"]) == (274500, approx(28.6, abs=0.05))
    attempts = opened.sql("FROM attempts WHERE run = 'tf-state'").to_pydict()
    assert attempts["saves"] == [183, 34]
    assert attempts["pauses"] == [2, 1]
    assert attempts["cadence_seconds"] == approx([568, 1738], abs=2)
    assert opened.table("pauses")["step"].to_pylist() == [190000, 274000, 10000]


PAUSED = [600, 600, 600 + 2 * HOUR, 600, 600]


def test_parallel_series_lose_their_time_once(summary):
    versions, findings = [], []
    for delay, name in enumerate(["generator", "discriminator"]):
        series = saves([1, 2, 3, 4, 5, 3], PAUSED, series=name, start=START + delay)
        versions += series
        findings += [
            finding(series[3], "timestamp_gap", 2 * HOUR),
            finding(series[5], "step_reset"),
        ]
    run = summary(versions, findings)
    assert (run["pauses"], run["lost_hours"]) == (1, 2)
    assert (run["attempts"], run["discarded_steps"]) == (2, 3)
    assert run["discarded_hours"] == approx(0.5)


def test_a_pause_on_record_for_another_rank_is_not_also_thrown_away(summary):
    ranks = [
        saves([1, 2, 3, 4, 5, 3], PAUSED, series=f"r{rank}", save={"rank": rank, "family": "r"})
        for rank in range(4)
    ]
    run = summary(
        [v for rank in ranks for v in rank], [finding(ranks[1][3], "timestamp_gap", 7200)]
    )
    assert (run["lost_hours"], run["discarded_steps"]) == (2, 3)
    assert run["discarded_hours"] == approx(0.5)


def test_two_pauses_within_one_interval_of_a_slower_series(summary):
    fast = saves(range(6), [600, 600 + HOUR, 600 + HOUR, 600, 600], series="fast")
    slow = saves([0, 5], [3000 + 2 * HOUR], series="slow")
    gaps = [finding(fast[n], "timestamp_gap", HOUR) for n in (2, 3)]
    run = summary(fast + slow, [*gaps, finding(slow[1], "timestamp_gap", 2 * HOUR)])
    assert (run["pauses"], run["lost_hours"]) == (2, 2)


def test_pauses_of_different_series_at_different_times_add_up(summary):
    early = saves(range(6), PAUSED, series="early")
    late = saves(range(6), PAUSED, series="late", start=START + 24 * HOUR)
    gaps = [finding(series[3], "timestamp_gap", 2 * HOUR) for series in (early, late)]
    assert summary(early + late, gaps)["lost_hours"] == 4


def test_a_resolved_gap_was_no_pause(summary):
    versions = saves(range(6), PAUSED)
    run = summary(versions, [finding(versions[3], "timestamp_gap", 7200, resolved_at=START)])
    assert (run["pauses"], run["lost_hours"], run["goodput"], run["open_findings"]) == (0, 0, 1, 0)


@pytest.mark.parametrize(
    "row", [{"time_source": "copied"}, {"time_source": "unknown", "saved_at": None}]
)
def test_unknown_times_are_not_zero(summary, row):
    run = summary(saves([10, 20, 30, 20], **row))
    unknown = ("lost_hours", "pauses", "goodput", "elapsed_hours", "discarded_hours")
    unknown += ("down_hours", "redone_hours", "useful_share")
    assert {run[name] for name in (*unknown, "last_saved_at", "cadence_seconds")} == {None}
    assert run["discarded_steps"] == 20


def test_one_interval_cannot_show_a_pause(summary):
    run = summary(saves([1, 2], 100 * HOUR))
    assert (run["elapsed_hours"], run["lost_hours"], run["goodput"]) == (100, None, None)


def test_each_step_is_thrown_away_once(summary, folder):
    run = summary(saves([10, 20, 30, 40, 50, 40, 50, 60, 20, 30]))
    attempts = catalog.open(folder).table("attempts").to_pydict()
    assert attempts["start_step"] == [0, 30, 10]
    assert attempts["discarded_steps"] == [40, 30, 0]
    assert attempts["restart_hours"] == [None, approx(1 / 6), approx(1 / 6)]
    assert (run["discarded_steps"], run["discarded_hours"]) == (70, approx(1))


@pytest.mark.parametrize(
    ("steps", "redone_minutes"),
    [([10, 20, 30, 40, 20, 30], 30), ([10, 20, 30, 40, 10], 30), ([10, 20, 30, 40, 40, 50], 10)],
)
def test_an_outage_that_ends_in_a_restart_is_time_down(summary, steps, redone_minutes):
    run = summary(saves(steps, [600, 600, 600, 600 + 48 * HOUR, 600][: len(steps) - 1]))
    assert (run["lost_hours"], run["goodput"]) == (0, 1)
    assert (run["down_hours"], run["redone_hours"]) == approx((48, redone_minutes / 60))
    useful_minutes = 10 * (len(steps) - 1) - redone_minutes
    assert run["useful_share"] == approx(useful_minutes / 60 / run["elapsed_hours"])


def test_a_crash_loop_does_no_useful_work(summary):
    run = summary(saves([10, 20, 30, 20, 10, 20, 10], [600, 600, HOUR, HOUR, 600, HOUR]))
    assert run["down_hours"] == approx(2.5)
    assert run["useful_share"] * run["elapsed_hours"] == approx(1 / 6)


def test_an_outage_counts_once_if_another_series_saw_it_as_a_pause(summary):
    main = saves([1, 2, 3, 2, 3, 4], PAUSED)
    other = saves([1, 4], [3000 + 2 * HOUR], series="other")
    run = summary(main + other, [finding(other[1], "timestamp_gap", 2 * HOUR)])
    assert (run["lost_hours"], run["down_hours"]) == (2, 2)


def test_a_step_that_is_saved_twice_at_once_is_no_restart(summary):
    run = summary(saves([1, 2, 3, 3], [600, 600, 5]))
    assert (run["down_hours"], run["redone_hours"], run["useful_share"]) == (0, 0, 1)


def test_broken_saves_and_one_wrong_clock_do_not_stretch_the_run(summary):
    versions = saves(range(7), HOUR)
    versions[2] = versions[2]._replace(saved_at=1000.0)
    versions[5] = versions[5]._replace(is_latest=True)
    versions[6] = versions[6]._replace(status="broken")
    run = summary(versions)
    assert run["elapsed_hours"] == 5
    assert run["last_saved_at"] == datetime.fromtimestamp(START + 5 * HOUR, UTC)


def test_what_is_safe(summary):
    rows = {
        1: {},
        10: {"on_disk": False},
        100: {"archive_uri": None},
        1000: {"damaged": True},
        10_000: {"archive_uri": None, "on_disk": False},
        100_000: {"archive_uri": None, "status": "broken"},
        1_000_000: {"archive_uri": None, "expired_at": START},
    }
    run = summary(
        [saves([1], series=f"s{size}", size=size, **row)[0] for size, row in rows.items()]
    )
    assert (run["bytes_archived"], run["bytes_on_disk"]) == (11, 1_101_101)
    assert (run["not_safe"], run["bytes_not_safe"]) == (2, 1100)
