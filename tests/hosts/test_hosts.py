import json
import re
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ckptflow.commands import nodes
from ckptflow.commands import resume as resuming
from ckptflow.errors import UsageError
from ckptflow.model.nodes import Node, parse_node
from ckptflow.pipeline.retain import Policies
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Policy, Settings
from tests.flows.conftest import start  # noqa: F401
from tests.flows.support import eventually
from tests.hosts.support import LAYOUTS, Cluster, deepspeed, per_rank_files, trainer
from tests.support import DATA, Archive, ckptflow, contents, flip_a_byte
from tests.watching.support import PROGRAM


@pytest.fixture
def cluster(folder_archive):
    return Cluster(folder_archive)


@pytest.fixture(params=["dcp", "dcp-no-collectives"])
def dcp(request, folder_archive, tmp_path):
    with tarfile.open(DATA / f"hosts/{request.param}.tar.gz") as tar:
        tar.extractall(tmp_path, filter="tar")
    cluster = Cluster(folder_archive)
    cluster.disks = [tmp_path / request.param / f"node{node}" for node in range(2)]
    return cluster


def test_real_parts_of_dcp(dcp, folder_archive):
    own = [contents(disk, "step_300") for disk in dcp.disks]

    assert "step_300 awaits node 0 of 2" in dcp(1, "archive").out
    assert "step_100 awaits node 0 of 2" in folder_archive("status", "exp").out
    assert dcp.steps() == []
    assert "now whole: step_300, step_100, step_200" in dcp(0, "archive").out

    assert folder_archive.names(status="complete", resumable=True) == [f"step_{n}00" for n in "123"]
    assert folder_archive.store.list("parts/open/") == {}
    assert len(folder_archive.store.list("locks/")) <= 5  # none is left of a save
    folder_archive("verify", "--deep")
    folder_archive("restore", "exp", "--to", "union")
    assert contents("union") == own[0] | own[1]
    dcp.replace(1)
    assert [each.path.name for each in dcp.on_all("resume")] == ["step_300"] * 2
    index = {path: data for path, data in own[0].items() if path.endswith("/.metadata")}
    assert contents(dcp.disks[1]) == own[1] | index


@pytest.mark.parametrize("node", [0, 1])
def test_without_node_a_real_part_is_not_complete(dcp, node):
    result = ckptflow("check", dcp.disks[node], "--deep", "--json", status=1).json

    assert {row["status"] for row in result["checkpoints"]} == {"broken"}
    assert {finding["kind"] for finding in result["findings"]} == {"missing_file"}
    assert all("one host's share" in finding["message"] for finding in result["findings"])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_jobs_life(folder_archive, layout):
    a_jobs_life(folder_archive, layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_jobs_life_on_s3(s3_location, layout):
    a_jobs_life(Archive(s3_location), layout)


def a_jobs_life(archive, layout):
    cluster = Cluster(archive, layout).save(10, 20, 30)
    written = [layout(30, node, 2, "first") for node in range(2)]
    cluster.on_all("archive")
    assert (cluster.steps(), cluster.pending()) == ([10, 20, 30], {})
    assert all("nothing new" in each.out for each in cluster.on_all("archive"))

    cluster.on_all("prune", "--keep-last", 1, "--min-keep", 1, "--apply", "--allow-same-disk")
    assert [contents(disk) for disk in cluster.disks] == written
    cluster(0, "archive")
    archive("expire", "exp", "--keep-last", 1, "--min-keep", 1, "--apply")
    assert cluster.steps() == [30]

    for node in range(2):
        cluster.replace(node)
        assert "30" in cluster(node, "resume").path.name
        assert written[node].items() <= contents(cluster.disks[node]).items()
        assert "nothing new" in cluster(node, "archive").out
    assert not any("rank1" in path or "_1" in path for path in contents(cluster.disks[0]))
    cluster.save(40).on_all("archive")
    assert cluster.steps() == [30, 40]
    assert "40" in archive("resume", "one-disk", "--name", "exp").path.name
    union = {path for node in range(2) for path in layout(40, node, 2, "")}
    assert contents("one-disk").keys() == union


@pytest.mark.parametrize("layout", LAYOUTS[:4])
@pytest.mark.parametrize("node", [0, 1])
def test_without_node_a_part_is_not_called_resumable(cluster, layout, node):
    cluster.layout = layout
    result = ckptflow("check", cluster.save(10).disks[node], "--json", status=None).json

    [row] = result["checkpoints"]
    assert row["status"] == "broken" or (node == 0 and row["resumable"] is None)
    assert row["status"] == "complete" or "one host's share" in result["findings"][0]["message"]


def test_what_all_hosts_wrote_alike_is_stored_once(folder_archive):
    Cluster(folder_archive, trainer, nodes=3).save(10).on_all("archive")

    assert len(folder_archive.keys("model.safetensors")) == 1
    assert len(folder_archive.keys("trainer_state.json")) == 3


@pytest.mark.parametrize(("resumes", "after"), [(True, 1), (False, 900)])
def test_parts_of_two_attempts_are_never_mixed(cluster, folder_archive, resumes, after):
    cluster.save(10, 20).on_all("archive")
    cluster.save(30)(0, "archive")
    old = cluster.replace(1)
    if resumes:
        assert [each.path.name for each in cluster.on_all("resume")] == ["step_20"] * 2

    cluster.save(30, mark="second", after=after)(1, "archive")
    assert cluster.steps() == [10, 20]
    cluster(0, "archive")

    folder_archive("restore", "exp", "--to", "back")
    assert contents("back") == contents(cluster.disks[0], "step_30") | contents(
        cluster.disks[1], "step_30"
    )
    assert (
        "step_30 can never become whole: no part came from node 1" in folder_archive("status").out
    )
    assert "Would delete 1" in folder_archive("expire", "exp").out
    folder_archive("expire", "exp", "--apply")
    assert (cluster.pending(), len(folder_archive.keys("/_data/"))) == ({}, 6)
    cluster.disks[1] = old
    cluster(1, "archive")
    assert len(folder_archive.table("checkpoints", step=30)) == 1


def test_a_late_part_does_not_split_a_start(cluster):
    cluster.save(10).on_all("archive")
    cluster.save(20)(0, "archive")
    old = cluster.replace(1)

    first = cluster(0, "resume")
    assert "Passing over a newer save: step_20 awaits node 1" in first.err
    cluster.archive("archive", old, "--name", "exp", "--node", "1/2")
    assert cluster.steps() == [10, 20]

    assert [cluster(node, "resume").path.name for node in (0, 1)] == ["step_10"] * 2
    assert [cluster(node, "resume").path.name for node in (1, 0)] == ["step_20"] * 2


def test_a_late_old_save_does_not_outrank_the_next_attempt(cluster):
    cluster.save(10).on_all("archive")
    old = [cluster.save(50).replace(0), cluster.replace(1)]
    cluster.on_all("resume")
    cluster.save(20).on_all("archive")

    for node, disk in enumerate(old):
        cluster.archive("archive", disk, "--name", "exp", "--node", f"{node}/2")

    assert cluster.steps() == [10, 20, 50]
    assert [each.path.name for each in cluster.on_all("resume")] == ["step_20"] * 2


def test_a_first_start_and_a_first_save_that_is_not_whole(cluster):
    assert [each.out for each in cluster.on_all("resume")] == ["", ""]
    cluster.save(10, on=[0])(0, "archive")

    assert "awaits node 1" in cluster(1, "resume", status=3).err
    assert cluster(1, "resume", "--fresh").out == ""


def test_a_hosts_clock_may_be_wrong(cluster):
    cluster.save(10, 20, skew=7200).on_all("archive")
    cluster.save(30, skew=7200)

    for node in (1, 0):
        cluster(node, "archive")

    assert cluster.steps() == [10, 20, 30]


def test_a_union_that_is_not_whole_waits_for_the_rest(folder_archive):
    cluster = Cluster(folder_archive, deepspeed).save(10)
    model = cluster.disks[0] / "global_step10/mp_rank_00_model_states.pt"
    aside = model.rename("aside")

    cluster.on_all("archive")
    assert (cluster.steps(), "no model state" in cluster.pending()[10]["message"]) == ([], True)
    aside.rename(model)
    cluster(0, "archive")

    assert cluster.steps() == [10]


def test_a_damaged_share_is_not_sent(cluster):
    file = cluster.save(10).disks[0] / "step_10/rank0.pt"
    file.write_bytes(file.read_bytes()[:-9])

    assert "step_10 of node 0 of 2 was not archived" in cluster(0, "archive", status=3).err


@pytest.mark.parametrize("layout", [LAYOUTS[1], per_rank_files])
def test_a_share_stays_unless_the_whole_save_can_be_restored(folder_archive, layout):
    cluster = Cluster(folder_archive, layout).save(10, 20).save(30, on=[0]).save(40)
    cluster.on_all("archive")
    [key] = (
        key
        for key in folder_archive.keys("rank1.pt")
        if "10" in key.rpartition("_data")[2][:20].split("-")[0]
    )
    folder_archive.store.put(key, flip_a_byte(folder_archive.store.get(key)))

    flags = ["--keep-last", 1, "--min-keep", 1, "--apply", "--allow-same-disk"]
    assert "was not pruned" in cluster(0, "prune", *flags, status=3).err

    left = {path for step in (10, 30, 40) for path in layout(step, 0, 2, "")}
    assert contents(cluster.disks[0]).keys() == left


@pytest.mark.slow
def test_two_watchers(cluster, start, folder_archive):  # noqa: F811
    Path("ckptflow.toml").write_text(
        "prune = {keep_last = 1, min_keep = 1, allow_same_disk = true}"
    )
    common = ["--name", "exp", "--node", "auto", "--archive", folder_archive.location]
    watchers = [
        start(*PROGRAM, "watch", disk, *common, SLURM_NODEID=str(node), SLURM_NNODES="2")
        for node, disk in enumerate(cluster.disks)
    ]
    for step in (10, 20):
        cluster.save(step)
        eventually(lambda step=step: step in cluster.steps(), "the save")

    for watcher in watchers:
        watcher.process.terminate()

    assert [watcher.process.wait() for watcher in watchers] == [0, 0]
    assert [[path.name for path in disk.iterdir()] for disk in cluster.disks] == [["step_20"]] * 2


@pytest.mark.parametrize(
    ("variables", "node"),
    [
        ({"SLURM_NODEID": "3", "SLURM_NNODES": "4", "SLURM_JOB_ID": "7"}, Node(3, 4, "7")),
        ({"GROUP_RANK": "1", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}, Node(1, 2)),
        ({"SKYPILOT_NODE_RANK": "2", "SKYPILOT_NUM_NODES": "4"}, Node(2, 4)),
        ({"JOB_COMPLETION_INDEX": "1", "NNODES": "3"}, Node(1, 3)),
        ({"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "2"}, Node(2, 4)),
        (
            {
                f"OMPI_COMM_WORLD_{k}": v
                for k, v in [("RANK", "1"), ("SIZE", "2"), ("LOCAL_SIZE", "1")]
            },
            Node(1, 2),
        ),
        ({"SLURM_NODEID": "0", "SLURM_JOB_NUM_NODES": "1"}, None),
    ],
)
def test_auto(variables, node):
    assert parse_node("auto", variables) == node


def test_wrong_usage():
    for text in ("2/2", "1", "auto"):
        with pytest.raises(UsageError, match="--node"):
            parse_node(text, {})
    assert "needs --name" in ckptflow("archive", ".", "--node", "0/2", status=2).err


def requests_for(hosts, proxy, monkeypatch, tmp_path):
    (tmp_path / str(hosts)).mkdir()
    monkeypatch.chdir(tmp_path / str(hosts))
    cluster = Cluster(Archive(f"{proxy.location}-{hosts}"), deepspeed, hosts)

    def send(node):
        workspace = Workspace(Settings(archive=cluster.archive.location))
        assert (
            nodes.archive(workspace, str(cluster.disks[node]), "exp", Node(node, hosts)).errors
            == ()
        )

    def resume(node):
        workspace = Workspace(Settings(archive=cluster.archive.location))
        folder = str(cluster.disks[node])
        return resuming.resume(workspace, folder, "exp", node=Node(node, hosts)).path.name

    def prune(node):
        policy = Policy(keep_last=1, min_keep=1, allow_same_disk=True)
        workspace, this = Workspace(Settings(archive=cluster.archive.location)), Node(node, hosts)
        done = nodes.prune(
            workspace, str(cluster.disks[node]), "exp", this, lambda _: Policies(policy), True
        )
        assert len(done.runs[0].pruned) == 1

    def for_each_host(work):
        """Requests beside the data's own, and bytes of data that were fetched."""
        before = len(proxy.requests)
        with ThreadPoolExecutor(hosts) as pool:
            list(pool.map(work, range(hosts)))
        made = proxy.requests[before:]
        data = [each for each in made if re.search("^[^?]*/_data/", each.target)]
        return (len(made) - len(data)) / hosts, sum(r.method == "GET" for r in data) / hosts

    cluster.save(10)
    for_each_host(send)
    cluster.save(20)
    archived = for_each_host(send)
    pruned = for_each_host(prune)
    for disk in cluster.disks:
        shutil.rmtree(disk)
    return {"archive": archived, "prune": pruned, "resume": for_each_host(resume)}


def test_no_host_waits_for_another(proxy):
    cluster = Cluster(Archive(proxy.location), deepspeed).save(10)
    # Retries are held too: on a busy machine the first request times out.
    gate = proxy.hold(100, method="PUT", match="zero_pp_rank_0_")

    def send(node):
        workspace = Workspace(Settings(archive=cluster.archive.location))
        return nodes.archive(workspace, str(cluster.disks[node]), "exp", Node(node, 2)).errors

    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(send, 0)
        try:
            assert (gate.reached.wait(170), send(1), stuck.done()) == (True, (), False)
        finally:
            gate.opened.set()
    assert (stuck.result(), cluster.steps()) == ((), [10])


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "most"), [(16, 70), (64, 55)])  # a busy machine adds a few looks
@pytest.mark.usefixtures("minio_server")
def test_each_hosts_work_stays_flat(proxy, monkeypatch, tmp_path, hosts, most):
    few, many = (requests_for(number, proxy, monkeypatch, tmp_path) for number in (4, hosts))

    print(json.dumps({4: few, hosts: many}))
    assert many["archive"][0] <= most
    assert many["prune"][1] == 0
    assert all(b <= 1.25 * a for work in few for a, b in zip(few[work], many[work], strict=True))
