"""Layouts and mishaps in which a host cannot tell from its own share what the save is."""

import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from ckptflow.archive.parts import Parts
from ckptflow.errors import CkptflowError
from ckptflow.hosts import sending
from ckptflow.model.checkpoints import OWN_PREFIX
from tests.hosts import support
from tests.hosts.support import Cluster, deepspeed, per_rank_files, per_rank_folder, with_ranks
from tests.support import ckptflow, contents

KEEP_ONE = ("--keep-last", 1, "--min-keep", 1, "--apply")
PER_RANK = [per_rank_files, per_rank_folder]


def written(cluster, step, mark="first"):
    each = (cluster.layout(step, node, cluster.nodes, mark) for node in range(cluster.nodes))
    return {path: data for files in each for path, data in files.items()}


def saved(folder):
    return {path: data for path, data in contents(folder).items() if OWN_PREFIX not in path}


def restored(cluster, *flags):
    cluster.archive("restore", "exp", "--to", folder := f"back{time.monotonic_ns()}", *flags)
    return saved(folder)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("layout", "foreign"),
    [
        (support.fsdp_in_the_trainer, ["optimizer_0/.metadata", "scheduler.pt"]),
        (support.deepspeed_in_the_trainer, ["latest", "mp_rank_00_model_states.pt"]),
        (support.distributed_megatron, ["__0_0.distcp", "common.pt", "iteration.txt"]),
        (support.rank_folders, []),
        (support.rank_folders_within, []),
        (support.one_model_in_a_folder, ["model_rank0.pt"]),
    ],
)
def test_more_layouts(folder_archive, layout, foreign):
    cluster = Cluster(folder_archive, layout, nodes=3).save(10, 20)
    [row, *_] = ckptflow("check", cluster.disks[1], "--json", status=None).json["checkpoints"]
    assert row["status"] != "complete" or not row["resumable"]

    cluster.on_all("archive")
    assert (cluster.pending(), restored(cluster)) == ({}, written(cluster, 20))
    cluster.on_all("prune", *KEEP_ONE, "--allow-same-disk")
    assert saved(cluster.disks[2]) == layout(20, 2, 3, "first")

    cluster.replace(1)
    assert all("20" in each.path.name for each in cluster.on_all("resume"))
    held = contents(cluster.disks[1])
    assert layout(20, 1, 3, "first").items() <= held.items()
    assert [end for end in foreign if not any(path.endswith(end) for path in held)] == []
    assert all("nothing new" in each.out for each in cluster.on_all("archive"))
    cluster.save(30).on_all("archive")
    assert (cluster.pending(), restored(cluster)) == ({}, written(cluster, 30))


@pytest.mark.parametrize("layout", PER_RANK)
def test_a_first_save_waits_for_its_last_ranks(folder_archive, layout):
    cluster = Cluster(folder_archive, with_ranks(layout, 4, 4)).save(10)
    late = [path for rank in "67" for path in cluster.disks[1].rglob(f"*rank{rank}.pt")]
    aside = [path.rename(path.name) for path in late]

    cluster.on_all("archive")
    assert cluster.steps() == []
    for path, place in zip(aside, late, strict=True):
        path.rename(place)
    cluster(1, "archive")

    assert restored(cluster) == written(cluster, 10)


@pytest.mark.parametrize("layout", PER_RANK)
@pytest.mark.parametrize("counts", [(2, 1), (1, 1)])
def test_from_the_second_such_save_on_fewer_ranks_are_meant(folder_archive, layout, counts):
    cluster = Cluster(folder_archive, with_ranks(layout, 2, 2))
    cluster.save(10).on_all("archive")
    cluster.layout = with_ranks(layout, *counts)

    cluster.save(20).on_all("archive")
    assert cluster.steps() == [10]
    cluster.save(30).on_all("archive")
    cluster.save(40).on_all("archive")

    assert cluster.steps() == [10, 20, 30, 40]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("layout", [*PER_RANK, deepspeed])
@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 3)])
def test_another_number_of_hosts(folder_archive, layout, before, after):
    old = Cluster(folder_archive, layout, before).save(10)
    old.on_all("archive")
    new = Cluster(folder_archive, layout, after)
    new.clock = old.clock

    new.on_all("resume")
    assert saved(new.disks[-1]) == written(old, 10)
    new.save(20).on_all("archive")
    assert new.steps() == [10, 20]
    new.save(30).on_all("archive")

    assert all("30" in each.path.name for each in new.on_all("resume"))


def test_a_file_that_comes_after_the_version_was_made(folder_archive):
    cluster = Cluster(folder_archive, support.one_model_in_a_folder).save(10)
    cluster.on_all("archive")
    early = cluster.disks[1] / "step_10/optim_rank1.pt"
    (late := early.with_name("scheduler.pt")).write_bytes(early.read_bytes())

    for node in (1, 0):
        cluster(node, "archive")

    assert (cluster.pending(), f"step_10/{late.name}" in restored(cluster)) == ({}, True)


def test_an_archived_share_does_not_join_the_next_save_of_its_name(folder_archive):
    cluster = Cluster(folder_archive).save(10)
    cluster.on_all("archive")
    cluster.save(10, on=[1], mark="second", after=30)(1, "archive")

    cluster(0, "archive")

    assert restored(cluster) == written(cluster, 10)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_host_writes_the_same_bytes_in_the_next_attempt(folder_archive, order):
    cluster = Cluster(folder_archive, support.trainer_on_first_node)
    cluster.save(10, 20).on_all("archive")
    folder_archive("rollback", "exp", "--step", 10)
    assert [each.path.name for each in cluster.on_all("resume")] == ["checkpoint-10"] * 2
    cluster.save(20, on=[0], mark="second").save(20, on=[1], after=0)

    for node in order:
        cluster(node, "archive")

    assert cluster.pending() == {}
    assert restored(cluster).items() >= contents(cluster.disks[0], "checkpoint-20").items()


@pytest.mark.parametrize("layout", [deepspeed, support.distributed_megatron])
@pytest.mark.quick_cases(1)
def test_a_save_over_the_one_that_was_resumed_from(folder_archive, layout):
    """Host 1 still has the files of host 0 that `resume` brought."""
    cluster = Cluster(folder_archive, layout).save(10)
    cluster.on_all("archive")
    cluster.on_all("resume")

    for mark in ("second", "the third"):
        cluster.save(10, mark=mark).on_all("archive")
        assert restored(cluster) == written(cluster, 10, mark)
    cluster.on_all("resume")

    assert saved(cluster.disks[1]).items() <= written(cluster, 10, "the third").items()


@pytest.mark.parametrize("layout", PER_RANK)
def test_a_rank_of_the_last_attempt_does_not_fill_a_gap(folder_archive, layout):
    cluster = Cluster(folder_archive, with_ranks(layout, 2, 2))
    cluster.save(10).on_all("archive")
    cluster.save(20, on=[1]).on_all("resume")

    cluster.layout = with_ranks(layout, 2, 1)
    cluster.save(20, mark="second")
    for node in range(2):
        cluster(node, "archive", status=None)
    assert cluster.steps() == [10]
    cluster.layout = lambda step, node, nodes, mark: layout(step, 3, 4, mark)
    cluster.save(20, on=[1], mark="second", after=1)(1, "archive")

    cluster.layout = with_ranks(layout, 2, 2)
    assert restored(cluster) == written(cluster, 20, "second")


def test_two_folders_under_one_number_do_not_write_over_each_other(folder_archive):
    cluster = Cluster(folder_archive).save(10)
    cluster(0, "archive")
    other = cluster.replace(1)
    cluster.save(10, on=[1], mark="other", after=0)
    announce = Parts.announce
    Path("ckptflow.toml").write_text('lock_timeout = "1s"')

    def overtaken(*arguments):
        with mock.patch.object(Parts, "announce", announce):
            where = ["--name", "exp", "--node", "1/2"]
            assert folder_archive("archive", other, *where, status=None).status != 2
        announce(*arguments)

    with mock.patch.object(Parts, "announce", overtaken):
        cluster(1, "archive")
    cluster(0, "archive")

    assert cluster.steps() == [10]
    folder_archive("verify", "--deep")


def test_after_a_refusal_the_advice_works(folder_archive):
    cluster = Cluster(folder_archive).save(10)
    assert "--node 0/2" in cluster(0, "resume", status=3).err

    cluster.on_all("archive")

    assert [each.path.name for each in cluster.on_all("resume")] == ["step_10"] * 2


def test_a_resume_that_is_repeated_after_a_failure_stays_in_its_start(folder_archive):
    cluster = Cluster(folder_archive).save(10)
    cluster.on_all("archive")
    cluster.save(20)(0, "archive")
    old = cluster.replace(1)
    cluster(0, "resume")
    with mock.patch(
        "ckptflow.commands.readying.fetch", side_effect=CkptflowError("The network is down.")
    ):
        cluster(1, "resume", status=3)
    folder_archive("archive", old, "--name", "exp", "--node", "1/2")

    assert (cluster.steps(), cluster(1, "resume").path.name) == ([10, 20], "step_10")


def test_a_host_that_is_a_start_behind_does_not_join_the_old_attempt(folder_archive):
    cluster = Cluster(folder_archive).save(10)
    cluster.on_all("archive")
    for node in (0, 1, 0):  # the launcher ran host 0's script twice
        cluster(node, "resume")
    cluster.clock = time.time()
    cluster.save(20, on=[0], after=0)(0, "archive")
    for node in (1, 0):
        cluster(node, "resume")

    cluster.clock = time.time()
    cluster.save(20, mark="second", after=1)(1, "archive")
    assert cluster.steps() == [10]
    cluster(0, "archive")

    assert restored(cluster) == written(cluster, 20, "second")


def test_expire_spares_a_part_whose_other_half_is_in_the_backlog(folder_archive):
    cluster = Cluster(folder_archive).save(10, 20)
    cluster.on_all("archive")
    cluster.save(20, 30, mark="second")(0, "archive")
    with mock.patch(
        "ckptflow.commands.nodes.send_shares", partial(sending.send_shares, which="newest")
    ):
        cluster(1, "archive")

    folder_archive("expire", "exp", "--apply")
    cluster(1, "archive")

    assert restored(cluster, "--step", 20) == written(cluster, 20, "second")


def test_a_best_model_does_not_end_the_wait_for_a_host(folder_archive):
    cluster = Cluster(folder_archive).save(10)
    cluster(0, "archive")
    (cluster.disks[0] / "best.pt").write_bytes(*per_rank_files(10, 0, 2, "best").values())
    cluster(0, "archive")

    folder_archive("expire", "exp", "--apply")
    cluster(1, "archive")

    assert restored(cluster, "--checkpoint", "step_10").items() >= written(cluster, 10).items()


@pytest.mark.parametrize("layout", PER_RANK)
def test_a_kill_while_the_records_of_a_whole_save_are_cleared(folder_archive, layout):
    cluster = Cluster(folder_archive, layout).save(10)
    with mock.patch.object(Parts, "close", lambda parts, slot: parts.withdraw(slot, range(2))):
        cluster.on_all("archive")

    assert cluster.pending() == {}
    assert all("nothing new" in each.out for each in cluster.on_all("archive"))
    assert folder_archive.store.list("parts/open/") == {}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("layout", PER_RANK)
def test_rulings_pins_and_a_lost_catalog(folder_archive, layout):
    cluster = Cluster(folder_archive, layout).save(10, 20, 30, 40)
    cluster.on_all("archive")
    folder_archive("pin", "exp", "--step", 10)
    folder_archive("reject", "exp", "--step", 40)
    folder_archive.store.delete(folder_archive.store.list("catalog/"))
    folder_archive("rebuild", status=None)
    folder_archive("verify", "--deep")

    assert all("30" in each.path.name for each in cluster.on_all("resume"))
    cluster.on_all("prune", *KEEP_ONE, "--allow-same-disk")
    assert contents(cluster.disks[1]).keys() >= {*layout(10, 1, 2, ""), *layout(30, 1, 2, "")}
    folder_archive("expire", "exp", *KEEP_ONE)
    assert restored(cluster, "--step", 10) == written(cluster, 10)


@pytest.mark.parametrize("name", ["adapter_rank16_step{}.pt", "rank_8/ckpt_{}.pt"])
def test_the_rank_of_a_matrix_is_no_share(folder_archive, name):
    for step in (10, 20):
        (path := Path("out", name.format(step))).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(*per_rank_files(step, 0, 1, "").values())

    folder_archive("archive", "out")

    assert len(folder_archive.keys("/manifests/")) == 2
