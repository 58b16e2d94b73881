import pytest

from ckptflow.lineage.latest import choose_latest
from ckptflow.model.checkpoints import Pointer
from ckptflow.model.history import ArchiveView, DiskView, RollbackNote
from ckptflow.model.saves import ranks_of
from tests.lineage.builders import HERE, START, history_of, save, version, version_id


def choice(versions, pointers=(), **options):
    disk = DiskView(
        place=HERE,
        checkpoints=[(row.id, row.checkpoint) for row in versions if row.on_disk],
        pointers=[Pointer("latest", name) for name in pointers],
        **options,
    )
    return choose_latest(
        history_of(versions), ArchiveView(), disk, lambda v: v.on_disk or v.restorable
    )


def latest(versions, **options):
    return [row.name for row in ranks_of(choice(versions, **options).group)]


def run(*steps, **fields):
    return [version(save(step), **fields) for step in steps]


def named(name, step, at, **fields):
    return version(save(step, at, name=name, series=name, **fields))


def rank(number, *steps):
    series = {"series": f"r{number}", "rank": number, "family": "r"}
    return [version(save(step, name=f"r{number}-{step}", **series)) for step in steps]


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        (run(1, 2, 3), ["ckpt-3"]),
        (run(1, 2) + run(3, status="broken"), ["ckpt-2"]),
        (run(1, 2) + run(3, status="writing"), ["ckpt-2"]),
        ([*run(1), version(save(2, resumable=False))], ["ckpt-1"]),
        ([*run(1), version(save(2, resumable=None))], ["ckpt-2"]),
        (run(1) + run(2, on_disk=False), ["ckpt-1"]),
        (run(1) + run(2, on_disk=False, stored=True), ["ckpt-2"]),
        (run(1) + run(2, on_disk=False, stored=True, damaged=True), ["ckpt-1"]),
        ([*run(5, 6), version(save(1, 900))], ["ckpt-1"]),
        (run(1, status="broken"), []),
        ([*run(1, 2), named("last.ckpt", 1, 10)], ["ckpt-2"]),
        ([*run(1, 2), named("last.ckpt", 2, 20)], ["last.ckpt"]),
        ([*run(1, 2), named("best.ckpt", 1, 20.5)], ["ckpt-2"]),
        ([*run(1, 2), named("other", 1, 900)], ["other"]),
        (rank(0, 1, 2) + rank(1, 1, 2), ["r0-2", "r1-2"]),
        (rank(0, 1, 2) + rank(1, 1), ["r0-1", "r1-1"]),
        (rank(0, 1) + rank(2, 1), []),
    ],
)
def test_the_latest(versions, expected):
    assert latest(versions) == expected


@pytest.mark.parametrize(("pointer", "expected"), [(1, 1), (3, 2), (7, 2)])
def test_a_pointer_wins_if_it_names_a_candidate(pointer, expected):
    versions = run(1, 2) + run(3, status="broken")

    assert latest(versions, pointers=[f"ckpt-{pointer}"]) == [f"ckpt-{expected}"]


@pytest.mark.parametrize(("later", "expected"), [([], 1), ([version(save(2, 900))], 2)])
def test_a_rollback_holds_until_the_run_saves_again(later, expected):
    rollback = RollbackNote((("ckpt-1", version_id(save(1))),), START + 30)

    assert latest(run(1, 3) + later, rollback=rollback) == [f"ckpt-{expected}"]
