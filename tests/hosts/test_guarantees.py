"""What holds for one host holds for several."""

import shutil
from pathlib import Path

import pytest

from tests.hosts import support
from tests.hosts.support import Cluster, per_rank_files, per_rank_folder, with_floats, with_ranks
from tests.hosts.test_hard_cases import KEEP_ONE, restored, saved, written
from tests.hosts.test_hosts import dcp  # noqa: F401
from tests.support import LONG_AGO, Archive, backdate, ckptflow, contents, flip_a_byte

PRUNE = ("prune", *KEEP_ONE, "--allow-same-disk")


@pytest.fixture
def cluster(folder_archive):
    return Cluster(folder_archive)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "layout",
    [support.own_optimizers, support.own_checkpoints, support.own_files, support.one_loose_model],
)
def test_each_host_gets_its_own_files_of_the_newest_save(folder_archive, layout):
    cluster = Cluster(folder_archive, layout)
    for step in (10, 20, 30):
        cluster.save(step).on_all("archive")
    assert (cluster.steps(), cluster.pending()) == ([10, 20, 30], {})

    cluster.replace(0), cluster.replace(1)
    assert all("30" in each.path.name for each in cluster.on_all("resume"))

    for node, disk in enumerate(cluster.disks):
        assert layout(30, node, 2, "first").items() <= contents(disk).items()
    assert all("nothing new" in each.out for each in cluster.on_all("archive"))


def test_saves_that_no_other_host_sends_are_an_error(cluster, folder_archive):
    cluster.save(10, 20)(0, "archive")
    folder_archive("status", "--fail-on", "warning", status=1)
    cluster(1, "archive")
    folder_archive("status", "--fail-on", "error")


def test_every_disk_is_freed_though_the_first_host_has_expired_the_save(cluster, folder_archive):
    cluster.save(10, 20, 30).on_all("archive")
    cluster(0, *PRUNE)
    folder_archive("expire", "exp", *KEEP_ONE)
    assert cluster.steps() == [30]

    cluster(1, *PRUNE)

    assert saved(cluster.disks[1]) == per_rank_folder(30, 1, 2, "first")


def test_a_budget_holds_for_a_hosts_disk(cluster):
    cluster.save(10, 20, 30, 40).on_all("archive")
    size = sum(map(len, contents(cluster.disks[1]).values()))

    cluster(1, "prune", "--max-size", f"{size * 4 // 5}B", "--apply", "--allow-same-disk")

    assert sorted(path.name for path in cluster.disks[1].iterdir())[0] == "step_20"


@pytest.mark.usefixtures("minio_server")  # a store without checksums has to be read
@pytest.mark.slow
def test_nobody_downloads_a_save_to_prune_or_to_judge_it(proxy):
    cluster = Cluster(Archive(proxy.location), with_floats, 3).save(10, 20).save(30, mark="nan")
    cluster.on_all("archive")
    assert cluster.archive.names(health="bad") == ["step_30"]
    before = len(proxy.seen("GET", "^[^?]*/_data/"))

    assert [each.path.name for each in cluster.on_all("resume")] == ["step_20"] * 3
    cluster.on_all(*PRUNE)

    assert [each.target for each in proxy.seen("GET", "^[^?]*/_data/")[before:]] == []
    assert [min(saved(disk))[:7] for disk in cluster.disks] == ["step_20"] * 3


def test_the_hook_does_not_run_for_a_save_with_a_nan(folder_archive):
    Path("ckptflow.toml").write_text('on_archived = ["touch", "hooked-{step}"]')
    cluster = Cluster(folder_archive, with_floats)
    cluster.save(10).on_all("archive")
    cluster.save(20, mark="nan").on_all("archive")
    assert [path.name for path in Path().glob("hooked-*")] == ["hooked-10"]


def test_values_that_hosts_read_apart_are_those_of_the_whole(dcp, folder_archive):  # noqa: F811
    dcp.on_all("archive")
    folder_archive("restore", "exp", "--to", "union", "--copy")

    [whole] = ckptflow("check", "union", "--deep", "--json").json["checkpoints"]
    [row] = folder_archive.table("checkpoints", step=300)
    assert row["tensor_summary"] == whole["tensor_summary"]
    assert row["parameter_norm"] > 0


@pytest.mark.parametrize("sent_first", [0, 1])
@pytest.mark.parametrize("layout", [per_rank_folder, per_rank_files])
def test_a_launcher_that_restarts_by_itself_mixes_no_tries(folder_archive, layout, sent_first):
    cluster = Cluster(folder_archive, layout)
    cluster.on_all("resume")
    cluster.save(10)(sent_first, "archive")

    cluster.save(10, mark="again", after=1)(1 - sent_first, "archive")
    assert cluster.steps() == []
    cluster(sent_first, "archive")

    assert restored(cluster) == written(cluster, 10, "again")


def test_a_host_that_has_saved_again_takes_no_part_of_the_try_before(cluster):
    cluster.save(10)(0, "archive")
    cluster.save(10, on=[0], mark="again", after=1).on_all("archive")
    assert cluster.steps() == []

    cluster.save(10, on=[1], mark="again", after=0).on_all("archive")
    cluster(0, "archive")

    assert restored(cluster) == written(cluster, 10, "again")


def test_a_save_that_all_hold_and_the_store_has_missed_is_resumed_from(cluster):
    cluster.save(100).on_all("archive")
    cluster.save(200, 300)
    assert cluster.resume_at_once() == ["step_300"] * 2


def test_a_save_that_one_host_lacks_is_set_aside(cluster):
    cluster.save(100).on_all("archive")
    cluster.save(200).save(300, on=[0])

    assert cluster.resume_at_once() == ["step_200"] * 2
    assert not (cluster.disks[0] / "step_300").exists()


@pytest.mark.parametrize("name", ["checkpoint_500.dat", "brain"])
def test_files_of_an_unknown_kind_come_back_to_their_host(cluster, name):
    for node, disk in enumerate(cluster.disks):
        disk.mkdir(parents=True)
        (disk / name).write_bytes(bytes([1, node]) * 99)
        backdate(disk, LONG_AGO)
    cluster.on_all("archive")
    before = [saved(cluster.replace(node)) for node in range(2)]

    assert all(each.out for each in cluster.on_all("resume"))
    assert list(map(saved, cluster.disks)) == before


@pytest.mark.parametrize("layout", [per_rank_folder, per_rank_files])
def test_without_node_half_of_the_launchers_ranks_are_no_save(folder_archive, monkeypatch, layout):
    disk = Cluster(folder_archive, with_ranks(layout, 4, 4)).save(10, 20).disks[0]
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")

    assert "--node" in folder_archive("archive", disk, status=3).err
    assert "--node" in folder_archive("resume", disk, status=3).err
    assert folder_archive.keys("/manifests/") == []


def test_a_rendezvous_that_numbers_the_hosts_anew(folder_archive):
    def launch(cluster, name, status):
        where = "--name", name, "--node", "0/2", "--archive", folder_archive.location
        command = "true", "--rdzv_backend=c10d"
        return ckptflow("exec", cluster.disks[0], *where, "--", *command, status=status)

    cluster = Cluster(folder_archive).save(10)
    cluster.on_all("archive")
    launch(cluster, "exp", 0)
    assert saved(cluster.disks[0]) == written(cluster, 10)

    cluster.layout = support.own_checkpoints
    cluster.replace(0), cluster.replace(1)
    cluster.on_all("resume")
    cluster.save(20).on_all("archive")
    assert "--node_rank 0" in launch(cluster, "exp", 2).err


def test_a_damaged_object_is_repaired_by_the_host_that_has_it(cluster, folder_archive):
    cluster.save(10).on_all("archive")
    [key] = folder_archive.keys("rank1.pt")
    folder_archive.store.put(key, flip_a_byte(folder_archive.store.get(key)))
    folder_archive("verify", "--deep", status=1)

    cluster.on_all("archive")

    folder_archive("verify", "--deep")
    assert restored(cluster) == written(cluster, 10)


def test_status_names_every_failing_host(folder_archive):
    cluster = Cluster(folder_archive, nodes=3).save(10)
    cluster.on_all("archive")
    shutil.rmtree(data := Path(folder_archive.location, "runs/exp/_data"))
    data.write_text("junk")
    cluster.save(20)

    for node in (0, 2):
        cluster(node, "archive", status=3)

    shown = folder_archive("status", "exp").out
    assert "(node 0 of 3)" in shown and "(node 2 of 3)" in shown


@pytest.mark.parametrize("layout", [per_rank_folder, support.deepspeed])
def test_hosts_that_share_a_folder_send_each_byte_once(folder_archive, layout):
    cluster = Cluster(folder_archive, layout)
    cluster.disks = [cluster.disks[0]] * 2
    cluster.on_all("resume")

    cluster.save(10, on=[0])(0, "archive", status=None)
    cluster.save(10, on=[1], after=0).save(20)
    sent = [cluster(node, "archive", "--json").json["runs"][0]["uploaded"] for node in (1, 0)]
    assert [sum("20" in name for name in each) for each in sent] == [1, 0]

    assert (cluster.steps(), cluster.pending()) == ([10, 20], {})
    shutil.rmtree(cluster.disks[0])
    assert all("20" in each.path.name for each in cluster.on_all("resume"))
    assert saved(cluster.disks[0]) == written(cluster, 20)


@pytest.mark.parametrize("layout", [support.per_rank_folder, support.deepspeed])
def test_a_shared_folder_needs_no_earlier_start(folder_archive, monkeypatch, layout):
    monkeypatch.setenv("CKPTFLOW_TIMERS__LEASE", "30s")
    cluster = Cluster(folder_archive, layout, 3)
    cluster.disks = [cluster.disks[0]] * 3

    cluster.save(10)
    assert ["stored" in cluster(n, "archive").out for n in (1, 2, 0)] == [True, False, False]
    assert cluster.steps() == [10]
    assert all("20" in name for name in cluster.save(20).resume_at_once())


def test_hosts_find_the_last_good_save_among_many_that_the_store_missed(folder_archive):
    cluster = Cluster(folder_archive, support.with_floats)
    cluster.save(10).on_all("archive")
    cluster.save(20, 30).save(40, 50, 60, mark="nan")

    assert cluster.resume_at_once() == ["step_30"] * 2


@pytest.mark.parametrize(("each", "ranks"), [(1, "01"), (2, "02")])
def test_on_a_shared_disk_each_host_is_given_its_own_first_rank(folder_archive, each, ranks):
    cluster = Cluster(folder_archive, with_ranks(per_rank_files, each, each))
    cluster.disks = [cluster.disks[0]] * 2
    cluster.save(10).on_all("archive")

    names = [result.path.name for result in cluster.on_all("resume")]

    assert names == [f"ckpt_step10_rank{rank}.pt" for rank in ranks]


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize("layout", [per_rank_folder, support.own_checkpoints])
def test_a_part_is_sent_under_the_number_that_it_was_written_with(
    folder_archive, monkeypatch, layout, has_started
):
    monkeypatch.setenv("CKPTFLOW_TIMERS__LEASE", "30s")
    cluster = Cluster(folder_archive, layout)
    if has_started:
        cluster.on_all("resume")
    cluster.save(10).on_all("archive")
    cluster.save(20)(0, "archive")
    cluster.disks.reverse()

    assert cluster.resume_at_once() == ["step_20"] * 2
    for node, disk in enumerate(cluster.disks):
        assert layout(20, node, 2, "first").items() <= contents(disk).items()


def test_fewer_hosts_do_not_make_a_save_of_more_whole(folder_archive):
    cluster = Cluster(folder_archive, nodes=3)
    cluster.save(10).on_all("archive")
    cluster.save(20).nodes = 2

    assert [each.path.name for each in cluster.on_all("resume")] == ["step_10"] * 2
    cluster.on_all("archive")
    assert cluster.steps() == [10]


def test_a_start_that_a_second_rank_has_left_open_is_not_the_next_launch(cluster):
    cluster.save(10).on_all("archive")
    cluster.on_all("resume")
    cluster(1, "resume")
    cluster.save(20)(1, "archive")

    assert [each.path.name for each in cluster.on_all("resume")] == ["step_20"] * 2


def test_a_starts_first_save_may_become_whole_after_its_second(folder_archive):
    cluster = Cluster(folder_archive, support.with_floats)
    cluster.save(10).on_all("archive")
    cluster.on_all("resume")
    cluster.save(20).save(30, mark="nan").on_all("archive")

    assert [each.path.name for each in cluster.on_all("resume")] == ["step_20"] * 2
