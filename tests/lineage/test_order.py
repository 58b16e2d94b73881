import pytest

from tests.lineage.builders import arrange, save, steps, version


def rows(*pairs, **fields):
    return [version(save(step, at), **fields) for step, at in pairs]


def listed(*pairs):
    return [
        version(save(step, at, position=n, listed=True), status="listed", time_source="recorded")
        for n, (step, at) in enumerate(pairs)
    ]


@pytest.mark.parametrize(
    ("versions", "order", "attempts"),
    [
        (rows((2, 20), (3, 30), (1, 10)), [1, 2, 3], [1, 1, 1]),
        (rows((5, 10), (6, 20), (1, 30), (2, 40)), [5, 6, 1, 2], [1, 1, 2, 2]),
        (rows((2, 10), (1, 10)), [1, 2], [1, 1]),
        (rows((3, 10), (1, 20), (2, 30), time_source="copied"), [1, 2, 3], [1, 1, 1]),
        (rows((1, 10), (3, 30)) + rows((2, 99), status="broken"), [1, 2, 3], [1, 1, 1]),
        (rows((5, 10), (6, 20)) + rows((1, 30), status="writing"), [5, 6, 1], [1, 1, 1]),
        (listed((1, 50), (2, 10), (3, 60)), [1, 2, 3], [1, 1, 1]),
        (listed((8, 10), (9, 20), (1, 30)), [8, 9, 1], [1, 1, 2]),
    ],
)
def test_saves_that_are_first_seen_together(versions, order, attempts):
    arranged = arrange(versions)

    assert steps(arranged) == order
    assert [row.attempt for row in arranged] == attempts
    assert [row.sequence for row in arranged] == list(range(len(order)))


@pytest.mark.parametrize(
    ("new", "order"),
    [
        (rows((40, 400)), [10, 20, 30, 40]),
        (rows((5, 400)), [10, 20, 30, 5]),
        (rows((15, 150)), [10, 15, 20, 30]),
        (rows((15, 900), time_source="copied"), [10, 15, 20, 30]),
    ],
)
def test_a_save_that_arrives_later(new, order):
    known = rows((10, 100), (20, 200), (30, 300))

    assert steps(arrange(known, new)) == order


def test_a_save_over_a_name_follows_it_whatever_the_clock_says():
    known = [version(save(10, 500, name="last"), on_disk=False)]

    assert steps(arrange(known, [version(save(9, 100, name="last"))])) == [10, 9]


def test_each_series_is_counted_by_itself():
    arranged = arrange([version(save(n, name=f"{s}{n}", series=s)) for n in (2, 1) for s in "ba"])

    assert [(row.name, row.sequence) for row in arranged] == [
        *(("a1", 0), ("a2", 1), ("b1", 0), ("b2", 1))
    ]
