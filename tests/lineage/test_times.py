import pytest

from ckptflow.lineage.times import find_copies, last_activity, time_of
from ckptflow.model.checkpoints import FileEntry
from tests.lineage.builders import START, save, version

LATER_NOTE = FileEntry("ckpt-1/notes.txt", "other", 1, (START + 500) * 10**9)


@pytest.mark.parametrize(
    ("each", "expected"),
    [
        (save(1, 10), (START + 10, "mtime")),
        (save(1, 10, recorded_at=START + 7.5), (START + 7.5, "recorded")),
        (save(1, 10, recorded_at=1e300), (START + 10, "mtime")),
        (save(1, 10, files=(*save(1, 10).files, LATER_NOTE)), (START + 10, "mtime")),
        (save(1, files=(LATER_NOTE,)), (START + 500, "mtime")),
        (save(1, files=(), changed_at=START + 3), (START + 3, "mtime")),
        (save(1, 10, listed=True), (None, "unknown")),
        (save(1, -START), (None, "unknown")),
    ],
)
def test_the_time_of_a_save(each, expected):
    assert time_of(each) == expected


def test_any_file_and_the_folder_count_as_activity():
    assert last_activity(save(1, 10, files=(*save(1, 10).files, LATER_NOTE))) == START + 500
    assert last_activity(save(1, 10, changed_at=START + 20)) == START + 20


def copies(arrivals, known=()):
    rows = [version(each) for each in arrivals]
    found = find_copies(rows, [version(each) for each in known])
    return [row.step for row in rows if row in found]


IN_TEXT_ORDER = [save(100, 0), save(200, 300), save(50, 600)]


@pytest.mark.parametrize(
    ("arrivals", "known", "expected"),
    [
        ([save(1, 0), save(2, 600), save(3, 1200)], [], []),
        ([save(1, 0), save(2, 0.01), save(3, 600)], [], [1, 2]),
        ([save(1, 0), save(2, 0.5), save(3, 1)], [], []),  # fast, but in order
        ([save(3, 0), save(1, 0.5), save(2, 1)], [], [3, 1, 2]),
        ([save(3, 0, size=10**10), save(1, 60, size=10**10)], [], [3, 1]),
        ([save(3, 0), save(1, 60)], [], []),  # too small to take a minute: a restart
        (IN_TEXT_ORDER, [], [100, 200, 50]),
        (IN_TEXT_ORDER, [save(7, 450)], []),  # the trainer saved in the middle of it
        ([save(100, 0), save(50, 200_000)], [], []),
        ([save(100, 0), save(200, 300), save(50, 9000)], [], []),  # it rested: a restart
        ([save(1, 0), save(2, 0.01), save(9, 0.5, name=".", series=".")], [], [1, 2, 9]),
        ([save(1, 600, position=0), save(2, 0, position=1)], [], [1, 2]),
    ],
)
def test_which_mtimes_are_a_copys(arrivals, known, expected):
    assert copies(arrivals, known) == expected
