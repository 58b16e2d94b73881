import pytest

from ckptflow.model.checkpoints import Pointer, Problem
from ckptflow.model.history import ArchiveView, DiskView, History
from ckptflow.rules.merge import merge
from tests.lineage.builders import HERE, START, THERE, save, steps, version, version_id

NOW, SETTLE = START + 1000, 600
CUT = (Problem("truncated", "cut short"),)


def disk(*saves, place=HERE, **fields):
    return DiskView(place=place, checkpoints=[(version_id(each), each) for each in saves], **fields)


def archive(*saves, **fields):
    rows = [version(each, stored=True) for each in saves]
    return ArchiveView(stored={row.id: "stored" for row in rows}, uncataloged=rows, **fields)


def merged(*disks, stored=None):
    history = History()
    for each in disks:
        history = merge(history, stored or archive(), each, NOW, SETTLE)
    return history


def states(history):
    return [(row.step, row.status, row.on_disk) for row in history.versions]


@pytest.mark.parametrize(
    ("each", "status"),
    [
        (save(1, 999), "complete"),
        (save(1, 999, problems=CUT), "writing"),
        (save(1, 10, problems=CUT), "broken"),
        (save(1, 999, checkable=False), "writing"),
        (save(1, 10, checkable=False), "complete"),
        (save(1, listed=True), "listed"),
        (save(1, listed=True, problems=CUT), "broken"),
    ],
)
def test_the_status_of_a_new_save(each, status):
    assert [row.status for row in merged(disk(each)).versions] == [status]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (disk(save(2)), [(1, "complete", False), (2, "complete", True)]),
        (disk(save(2), only="ckpt-2"), [(1, "complete", True), (2, "complete", True)]),
        (
            disk(save(2), place=THERE, elsewhere=frozenset([version_id(save(1))])),
            [(1, "complete", True), (2, "complete", True)],
        ),
        (None, [(1, "complete", True)]),
    ],
)
def test_a_row_outlasts_its_files(second, expected):
    assert states(merged(disk(save(1)), second)) == expected


@pytest.mark.parametrize(("staging", "left"), [(True, []), (False, [(1, "listed", False)])])
def test_a_save_that_vanishes_while_it_is_written(staging, left):
    assert states(merged(disk(save(1, 999, problems=CUT, staging=staging)), disk())) == left


def test_manifests_join_the_history_and_can_be_the_latest():
    history = merged(disk(save(1)), stored=archive(save(1), save(2)))

    assert [(row.on_disk, row.stored) for row in history.versions] == [(True, True), (False, True)]
    assert steps(history.latest) == [2]


def test_pins_damage_and_lost_manifests_follow_the_archive():
    first, second, third = (version_id(save(step)) for step in (1, 2, 3))
    known = merged(disk(), stored=archive(save(1), save(2), save(3)))
    now = ArchiveView(
        stored={first: "", second: ""}, pinned=frozenset([first]), damage={second: list(CUT)}
    )

    history = merge(known, now, None, NOW, SETTLE)

    assert [(row.id, row.stored, row.pinned, row.damaged) for row in history.versions] == [
        *((first, True, True, False), (second, True, False, True), (third, False, False, False))
    ]
    assert steps(history.latest) == [1]


def test_a_pointer_on_disk_names_the_latest():
    history = merged(disk(save(1), save(2), pointers=[Pointer("latest", "ckpt-1")]))

    assert (steps(history.latest), history.pointers) == ([1], ("ckpt-1",))


def test_merging_again_changes_nothing_and_the_known_history_is_left_alone():
    known = merged(disk(save(1)))
    before = repr(known)

    history = merge(known, archive(), disk(save(2)), NOW, SETTLE)

    assert repr(known) == before
    assert merge(history, archive(), disk(save(2)), NOW, SETTLE) == history


def test_a_glimpse_that_was_archived_stays_when_its_name_is_saved_again():
    first, second = (save(step, 990 + step, name="last.pt", series="last.pt") for step in (1, 2))
    known = merged(disk(first._replace(problems=CUT)))

    history = merge(known, archive(first, second), None, NOW, SETTLE)

    assert [(row.step, row.saved_at) for row in history.versions] == [
        (1, START + 991),
        (2, START + 992),
    ]
