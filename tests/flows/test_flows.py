"""Flows, alerts and work pools, on one Prefect server."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from ckptflow.errors import CkptflowError, TransientStoreError, UsageError
from ckptflow.settings import Policy
from tests.commands.test_health import Floats
from tests.flows.support import PREFECT, eventually
from tests.notify.chats import Chat
from tests.support import (
    EXAMPLES,
    PROJECT,
    Archive,
    Trainer,
    ckptflow,
    contents,
    flip_a_byte,
    names,
)

CLOCKED = {"archived_at", "first_seen", "flow_run_id"}


@pytest.fixture
def flows(api):
    from ckptflow.flows.lifecycle import lifecycle
    from ckptflow.flows.restore import restore
    from ckptflow.flows.retention import retention
    from ckptflow.flows.verify import verify

    return SimpleNamespace(lifecycle=lifecycle, restore=restore, retention=retention, verify=verify)


@pytest.fixture
def archive(tmp_path):
    return Archive(tmp_path / "ckptflow-archive")


@pytest.fixture
def trainer(tmp_path):
    return Trainer(tmp_path / "runs/exp")


@pytest.fixture
def hooked(api, receiver, monkeypatch):
    """A receiver that the config names as its webhook."""
    monkeypatch.setenv("CKPTFLOW_WEBHOOK", receiver.url)
    Path("ckptflow.toml").write_text('settle = 0\n[sources.runs]\npath = "runs/*"\n')
    return receiver


def truncate(trainer, step):
    path = trainer.path(step, "model.safetensors")
    path.write_bytes(path.read_bytes()[:-10])
    os.utime(path, (trainer.clock, trainer.clock))


def announced(api, archive):
    from ckptflow.tasks.events import archive_tag

    events = api.events("ckptflow.", **{"ckptflow.archive": archive_tag(archive.store.uri())})
    kinds = [event["event"].removeprefix("ckptflow.") for event in events]
    return [kind for kind in kinds if kind != "checkpoint.archived"]


def test_the_flow_and_direct_leave_the_same_catalog(api, trainer, tmp_path):
    shutil.copytree(EXAMPLES, "runs")
    truncate(trainer.save(10, 20, 30, 5, 15), 15)
    Path("ckptflow.toml").write_text("expire = { keep_last = 1 }")
    catalogs = []
    for flags in ([], ["--direct"]):
        archive = Archive(tmp_path / "archive")
        result = archive("run", "runs", "--json", *flags)
        assert result.err == ""
        assert len(result.json["checkpoints"]) == 228
        catalogs.append(
            {
                table: [
                    {key: value for key, value in row.items() if key not in CLOCKED}
                    for row in archive.table(table)
                ]
                for table in ("checkpoints", "files", "findings", "metrics")
            }
            | {"events": sorted((e["action"], e["version"]) for e in archive.table("events"))}
        )
        flow_run_ids = {event["flow_run_id"] for event in archive.table("events")}
        assert flow_run_ids == {None if flags else api.last_run()["id"]}
        shutil.rmtree(archive.location)

    assert catalogs[0] == catalogs[1]


def test_a_flow_run_shows_its_tasks_findings_and_assets(api, flows, archive, tmp_path):
    name = "<script>{x}|[a](b) *c*"
    trainer = Trainer(tmp_path / name).save(10, 20)
    truncate(trainer, 20)

    result = flows.lifecycle(trainer.folder, Path(archive.location))

    assert result["runs"][0]["uploaded"] == names(10)
    assert [finding["kind"] for finding in result["findings"]] == ["truncated"]
    run = api.last_run()
    assert run["state_name"] == "Completed"  # a broken checkpoint is no failure of the flow
    stages = [f"{stage} {name}" for stage in ("archive", "catalog", "announce")]
    stages += [f"parse {tmp_path.name}/{name}", "validate 1 run"]
    done = dict.fromkeys(stages, ("Completed", 1))
    eventually(lambda: api.tasks(run) == done, "the task runs")
    [markdown] = api.artifacts(run, "markdown")
    assert r"truncated**: &lt;script&gt;{x}\|\[a\](b) \*c\*, checkpoint-20: " in markdown
    assert "```sh\nckptflow resume " in markdown
    markdown = re.sub(r"^```sh\nckptflow .*\n```$", "", markdown, flags=re.MULTILINE)
    assert "<" not in markdown
    for uri in (f"file://{archive.location}", f"file://{archive.location}/catalog"):
        labels = {"prefect.resource.id": uri}
        eventually(lambda k=labels: api.events("prefect.asset.materialization.succ", **k), uri)


def test_a_long_upload_shows_its_progress(api, flows, trainer, monkeypatch):
    monkeypatch.setattr("ckptflow.tasks.progress.INTERVAL", 0.3)
    monkeypatch.setenv("CKPTFLOW_MAX_BANDWIDTH", "1MB/s")
    trainer.size = 1_000_000

    flows.lifecycle([trainer.save(10).folder])

    eventually(lambda: api.artifacts(api.last_run(), "progress") == [100], "the progress artifact")


def test_only_what_can_pass_is_retried_and_one_run_does_not_stop_another(
    api, archive, tmp_path, monkeypatch
):
    from ckptflow.commands import run as stages

    faults = {"runs/flaky": [TransientStoreError("503")], "runs/denied": [CkptflowError("403")]}

    def faulty(result, real=stages.archive_run):
        left = faults[result.name]
        return result.with_errors([left.pop()]) if left else real(result)

    monkeypatch.setattr(stages, "archive_run", faulty)
    monkeypatch.setattr("ckptflow.tasks.stages.RETRY_DELAYS", [0.1, 0.1])
    for name in faults:
        Trainer(tmp_path / name).save(10)

    result = archive("run", "runs", status=3)

    assert result.err == "error: 403\n"
    assert [row["run"] for row in archive.table("events")] == ["runs/flaky"]
    run = api.last_run()
    assert run["state_name"] == "Failed"
    assert "**error**: 403" in api.artifacts(run, "markdown")[0]
    wanted = {"archive runs/flaky": ("Completed", 2), "archive runs/denied": ("Failed", 1)}
    eventually(lambda: wanted.items() <= api.tasks(run).items(), "the task runs")


def test_a_flow_in_an_outage_leaves_upload_failed(api, flows, archive, trainer, monkeypatch):
    def unreachable(workspace):
        raise TransientStoreError("The store does not answer.")

    archive.run(trainer.save(10).folder)
    with monkeypatch.context() as patch, pytest.raises(TransientStoreError):
        patch.setattr("ckptflow.tasks.stages.RETRY_DELAYS", [0.01])
        patch.setattr("ckptflow.runs.workspace.Workspace.registry", unreachable)
        flows.lifecycle(trainer.save(20).folder)

    assert "does not answer" in api.artifacts(api.last_run(), "markdown")[0]
    (why,) = archive("status", "exp", "--json").json["run"]["why"]
    assert "checkpoint-20 could not be archived" in why and "does not answer" in why
    assert flows.lifecycle(trainer.folder)["findings"] == []


def test_restore_verify_and_retention_are_flows(api, flows, archive, trainer, tmp_path):
    archive.run(trainer.save(10, 20, 30, 40).folder)
    policy = Policy(keep_last=2, allow_same_disk=True)

    plan = flows.retention(trainer.folder, prune=policy)["plan"]
    assert [row["name"] for row in plan if row["action"] == "delete"] == names(10, 20)
    assert trainer.steps == [10, 20, 30, 40]
    original = contents(trainer.folder, "checkpoint-10")
    flows.retention([f"{trainer.folder}\n"], apply=True, prune=policy)
    assert trainer.steps == [30, 40]

    restored = flows.restore(" exp\n", f"{tmp_path}/back \r\n", None, None, "checkpoint-10")
    assert restored["path"] == str(tmp_path / "back/checkpoint-10")
    assert contents(tmp_path / "back") == original
    with pytest.raises(UsageError, match="Did you mean exp"):
        flows.restore("expp", "back")
    assert "Did you mean exp" in api.artifacts(api.last_run(), "markdown")[0]

    [key] = archive.keys("checkpoint-20/model")
    archive.store.put(key, flip_a_byte(archive.store.get(key)))
    assert [finding["kind"] for finding in flows.verify(deep=True)["findings"]] == ["corrupt"]
    assert "damaged" in api.artifacts(api.last_run(), "markdown")[0]
    eventually(lambda: announced(api, archive) == ["finding.corrupt"], "the event")


@pytest.mark.slow
def test_the_artifact_and_the_terminal_say_what_a_save_is_good_for(api, flows, archive, tmp_path):
    trainer = Floats(tmp_path / "exp").save(10).save(20, resumable=False).save(30)
    archive.run(trainer.save(40, scale=math.nan).folder, "--fail-on", "never")
    archive("pin", "exp@10", "--as", "prod")
    cases = [
        ("latest", None, 30, "Resume from"),
        ("prod", "copy", 10, "Evaluate or inspect"),
        ("30", "weights_only", 30, "Evaluate or fine-tune the weights in"),
        ("20", None, 20, "Evaluate or fine-tune the weights in"),
        ("40", "copy", 40, "Only look for the fault in"),
    ]
    for which, option, step, advice in cases:
        result = flows.restore(f"exp@{which}", which, **{option: True} if option else {})
        flags = [f"--{option.replace('_', '-')}"] if option else []
        said = archive("restore", f"exp@{which}", "--to", f"typed-{which}", *flags).err

        assert (result["run"], result["restored"]) == ("exp", names(step))
        [markdown] = api.artifacts(api.last_run(), "markdown")
        assert markdown.splitlines()[-1].startswith(f"{advice} /")
        assert said.endswith(f"{advice} it.\n")
        for text in (markdown, said):
            assert ("checkpoint-40 is bad: NaN" in text) == (step == 40)
            assert ("checkpoint-20 holds weights only" in text) == (step == 20)


@pytest.mark.slow
def test_errors_name_fields_unless_the_flow_was_started_with_flags(api, flows, archive, trainer):
    archive.run(trainer.save(10, 20).folder)
    Trainer("taken", seed=1).save(20)

    with pytest.raises(UsageError, match=r"^`mode` needs `best`\.$"):
        flows.restore("exp", "back", mode="min")
    with pytest.raises(
        UsageError, match=r"^`to` s3://a-b/c: .* `ckptflow restore exp --copy --to "
    ):
        flows.restore("exp", "s3://a-b/c")
    with pytest.raises(CkptflowError, match="replace it with `force`"):
        flows.restore("exp", "taken", copy=True)
    run = api.last_run()
    assert "`force`" in run["state"]["message"]
    assert "force" in (markdown := api.artifacts(run, "markdown")[0]) and "--" not in markdown
    with pytest.raises(UsageError, match="or the setting `allow_same_disk`"):
        flows.retention(trainer.folder, apply=True, prune=Policy(keep_last=1, min_keep=1))
    Path("ckptflow.toml").write_text("prune = { keep_last = 1, min_keep = 1 }")
    assert "or --allow-same-disk" in archive("run", trainer.folder, status=2).err


def test_only_flags_are_reworded(api):
    from ckptflow.tasks.wording import in_fields

    form = {"run": "a --step", "step": 1, "copy": False, "weights_only": False}
    unchanged = [
        "To undo it: ckptflow rollback exp --step 5",
        "Run `aws s3 sync --copy a b`.",
        "a --step has no save '--copy' in /x/--copy, lr--step or --copy/b, and needs --node.",
    ]
    for text in unchanged:
        said = in_fields(f"(--copy does not.) {text}\nGive --weights-only.", form)
        assert said == f"(`copy` does not.) {text}\nGive `weights_only`."


@pytest.mark.slow
def test_a_run_started_by_hand_is_next_and_scheduled_ones_do_not_pile_up(api, trainer, monkeypatch):
    from prefect import get_client
    from prefect.flow_engine import run_flow

    from ckptflow.flows import lifecycle as module

    trainer.save(10)
    Path("ckptflow.toml").write_text('sources.runs = { path = "runs/*", every = "24h" }')
    ckptflow("deploy", "--prefix", "turns", "--pool", "turns")
    name = "lifecycle/turns-runs"
    api.post(f"/deployments/{api.deployment(name)['id']}/schedule", min_runs=3)
    first, due, between = api.runs_of(name, "SCHEDULED")[:3]
    by_hand, passes = api.trigger(name), []

    def state(run):
        return api.get(f"/flow_runs/{run['id']}")["state"]

    def pick_up(run):
        """As a worker does."""
        api.post(f"/flow_runs/{run['id']}/set_state", state={"type": "PENDING"})
        return state(run)["name"]

    def execute(run):
        now = {"type": "PENDING", "name": "Submitting"}  # without the time that it is due at
        details = state(run)["state_details"] | {"scheduled_time": None, "transition_id": None}
        path = f"/flow_runs/{run['id']}/set_state"
        api.post(path, state=now | {"state_details": details}, force=True)
        with get_client(sync_client=True) as client:
            flow_run = client.read_flow_run(run["id"])
        run_flow(module.lifecycle, flow_run, flow_run.parameters)
        return state(run)["name"]

    def long_pass(*arguments, real=module.run_pass, **options):
        if not passes:
            assert [pick_up(by_hand), pick_up(due)] == ["AwaitingConcurrencySlot"] * 2
            eventually(lambda: state(due)["type"] == "CANCELLED", "the scheduled run to go")
        passes.append(real(*arguments, **options))
        return passes[-1]

    monkeypatch.setattr(module, "run_pass", long_pass)
    monkeypatch.setattr("ckptflow.tasks.turns.INTERVAL", 0.2)

    assert (pick_up(first), execute(first)) == ("Pending", "Completed")
    waiting = api.get(f"/flow_runs/{by_hand['id']}")
    assert waiting["next_scheduled_start_time"] == waiting["expected_start_time"]
    assert (pick_up(between), execute(between), len(passes)) == ("Pending", "Skipped", 1)
    assert (pick_up(by_hand), execute(by_hand), len(passes)) == ("Pending", "Completed", 2)


@pytest.mark.slow
def test_each_new_finding_is_announced_once(api, archive, hooked, tmp_path, monkeypatch):
    name = '<!channel> "{{ 7*7 }}" & co'
    trainer = Trainer(tmp_path / "runs" / name).save(10, 20, 5)
    ckptflow("run")  # the reset is old history

    truncate(trainer.save(15), 15)
    ckptflow("run", "--direct")
    assert hooked.kinds == ["truncated"]
    with monkeypatch.context() as killed:
        killed.setattr("ckptflow.notify.outbox.write_note", lambda *arguments: None)
        ckptflow("run")
    ckptflow("run")
    ckptflow("run")
    assert hooked.wait_for(1) == ["truncated"]

    trainer.remove(15)
    trainer.save(1)
    ckptflow("run")

    assert hooked.wait_for(2) == ["truncated", "step_reset"]
    expected = ["finding.step_reset", "finding.truncated", "resolved.truncated"]
    eventually(lambda: sorted(announced(api, archive)) == expected, "the events")
    assert '&lt;!channel&gt; "{{ 7*7 }}" &amp; co' in hooked.messages[0]["text"]
    assert hooked.messages[0]["finding"]["run"] == name
    stored = [api.post(f"/{kind}/filter") for kind in ("flow_runs", "logs", "artifacts")]
    stored += [api.post("/automations/filter"), api.post("/block_documents/filter")]
    assert "very-secret-token" not in json.dumps(stored)


@pytest.mark.slow
def test_the_automation_reaches_teams_for_a_worker_without_a_webhook(api, archive, trainer):
    from prefect import get_client

    from ckptflow.deployments.automations import deliver_alerts, stop_delivering
    from ckptflow.tasks.events import archive_tag

    tag, name = archive_tag(archive.store.uri()), '**a** "{{ 7*7 }}" <b>'
    run = ("run", trainer.save(10, 20).folder, "--name", name, "--settle", 0)
    with Chat("workflow", "/relay#teams") as chat, get_client(sync_client=True) as client:
        deliver_alerts(client, tag, chat.url)
        archive(*run)  # what a first pass finds is old history
        trainer.save(5)
        archive(*run)
        eventually(lambda: chat.shown, "the card")
        stop_delivering(client, tag)

    assert f"step_reset in {name}, checkpoint-5" in chat.shown[0]


@pytest.mark.slow
def test_each_archived_save_is_an_event_whoever_uploaded_it(api, flows, archive, trainer):
    from ckptflow.flows.monitor import monitor
    from ckptflow.tasks.events import archive_tag

    def payloads():
        labels = {"ckptflow.archive": archive_tag(archive.store.uri())}
        return [event["payload"] for event in api.events("ckptflow.checkpoint.archived", **labels)]

    flows.lifecycle(trainer.save(10).folder)
    archive.run(trainer.save(20).folder)
    flows.lifecycle(trainer.folder)
    archive("archive", trainer.save(30).folder)
    assert monitor()["runs"][0]["archived"] == 3

    eventually(lambda: sorted(each["step"] for each in payloads()) == [10, 20, 30], "the events")
    uris = {row["archive_uri"] for row in archive.table("checkpoints")}
    assert {(each["run"], each["uri"]) for each in payloads()} == {("exp", uri) for uri in uris}


@pytest.mark.slow
def test_a_stall_on_a_newer_save_is_a_new_finding(api, archive, hooked, trainer):
    from ckptflow.cli.with_prefect import run_with_prefect
    from ckptflow.config.loading import load_settings
    from ckptflow.runs.workspace import Workspace

    def pass_after(minutes):
        workspace = Workspace(load_settings(), clock=lambda: trainer.clock + 60 * minutes)
        assert run_with_prefect(workspace, []).errors == []

    Path("ckptflow.toml").write_text(
        'severities.timestamp_gap = "info"\n[sources.runs]\npath = "runs/*"\n'
    )
    trainer.save(10, 20, 30, 40, 50)
    for minutes in (1, 30, 60):
        pass_after(minutes)
    trainer.save(60, after=4000)
    for minutes in (1, 30):
        pass_after(minutes)

    assert hooked.wait_for(2) == ["stalled", "stalled"]
    assert [message["finding"]["name"] for message in hooked.messages] == names(50, 60)
    eventually(lambda: "resolved.stalled" in announced(api, archive), "the end of the stall")


def test_many_findings_at_once_end_in_a_digest(api, archive, hooked, trainer):
    trainer.clock = time.time() - 1000
    for step in range(1, 14):
        truncate(trainer.save(step, after=10), step)

    ckptflow("run")

    assert sorted(hooked.wait_for(11)) == ["digest", *["truncated"] * 10]
    assert any(
        m["text"].startswith("3 more findings (3 truncated) in exp") for m in hooked.messages
    )
    eventually(lambda: announced(api, archive).count("finding.truncated") == 13, "the events")


IDLE_PASS = """
import json, sys
from ckptflow.flows.lifecycle import lifecycle
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
import ckptflow.runs.workspace as workspace
idle = lifecycle(), [path for path in opened if path.endswith(".parquet")]
now = workspace.Workspace.now
workspace.Workspace.now = lambda self: now(self) + 7200
late = lifecycle()
read = [path for path in opened if "checkpoint-" in path and "." in path.rpartition("/")[2]]
print(json.dumps([*idle, late, read, "great_expectations" in sys.modules]))
"""


@pytest.mark.slow
def test_an_idle_pass_reads_no_checkpoint_and_still_notices_a_stall(api, flows, trainer, hooked):
    trainer.clock = time.time() - 1800
    trainer.save(10, 20, 30)
    flows.lifecycle()
    table = next(Path("ckptflow-archive/catalog/checkpoints").iterdir())
    written = table.stat()

    output = subprocess.run([sys.executable, "-c", IDLE_PASS], check=True, stdout=subprocess.PIPE)

    idle, parquet_opened, late, checkpoints_read, imported_the_suite = json.loads(output.stdout)
    assert (idle["findings"], parquet_opened) == ([], [])
    assert [finding["kind"] for finding in late["findings"]] == ["stalled"]
    assert (checkpoints_read, imported_the_suite) == ([], False)
    assert (table.stat().st_ino, table.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)


@pytest.mark.slow
def test_deploying_again_follows_the_config(api, hooked, monkeypatch):
    def deployed():
        found = api.post("/deployments/filter", deployments={"name": {"like_": "again-"}})
        return {
            (each["entrypoint"].rpartition(".")[2], each["name"]): (
                f"{each['work_pool_name']}/{each['work_queue_name']}",
                [schedule["schedule"].get("cron") for schedule in each["schedules"]],
            )
            for each in found
        }

    config = Path("ckptflow.toml")
    tied = '[sources.b]\npath = "b"\nqueue = "node-1"\n'
    config.write_text(f'[sources.a]\npath = "a"\n{tied}cron = "0 * * * *"\ntimezone = "Asia/Tokyo"')
    result = ckptflow("deploy", "--prefix", "again", "--pool", "p")
    assert "prefect worker start --pool p --work-queue node-1" in result.out
    assert deployed()["lifecycle", "again-b"] == ("p/node-1", ["0 * * * *"])
    assert deployed()["restore", "again-restore-b"] == ("p/node-1", [])
    assert len({name for _, name in deployed()}) == len(deployed()) == 7
    automations = len(api.post("/automations/filter"))

    current = api.deployment("verify/again-verify-archive")
    api.post("/deployments/", name="again-archive", **{k: current[k] for k in ("flow_id", "tags")})
    config.write_text(tied.replace("queue", "pool"))
    monkeypatch.delenv("CKPTFLOW_WEBHOOK")
    ckptflow("deploy", "--prefix", "again", "--pool", "p")
    assert deployed()["lifecycle", "again-b"] == ("node-1/default", [])
    assert not {("lifecycle", "again-a"), ("verify", "again-archive")} & deployed().keys()
    assert len(api.post("/automations/filter")) == automations - 2

    Path("other.toml").write_text(tied)
    result = ckptflow("deploy", "--prefix", "again", "--config", "other.toml", status=2)
    assert "belongs to another config" in result.err


@pytest.mark.slow
def test_prefect_deploys_the_yaml_file(api, hooked, tmp_path):
    ckptflow("deploy", "--prefix", "yaml", "--pool", "yaml")
    config = str(tmp_path / "ckptflow.toml")
    shutil.copy(PROJECT / "deployments/prefect.yaml", ".")

    subprocess.run(
        [*PREFECT, "--no-prompt", "deploy", "--all"],
        env=os.environ | {"CKPTFLOW_CONFIG": config, "CKPTFLOW_POOL": "yaml"},
        check=True,
    )

    for flow in ("lifecycle", "upload", "verify", "restore", "retention"):
        deployment = api.deployment(f"{flow}/{flow}-all-sources".replace("lifecycle-", ""))
        if flow in ("lifecycle", "verify"):
            assert deployment["concurrency_options"]["collision_strategy"] == "ENQUEUE"
        assert (deployment["work_pool_name"], deployment["parameters"]["config"]) == (
            "yaml",
            config,
        )
        assert deployment["parameter_openapi_schema"]["properties"]["archive"]["description"]
    for name in ("restore/restore-all-sources", "restore/yaml-archive"):
        deployment = api.deployment(name)
        assert "Copy or restore a checkpoint" in deployment["tags"]
        form = deployment["parameter_openapi_schema"]["properties"]
        assert sorted(form, key=lambda name: form[name]["position"])[:3] == ["copy", "run", "to"]
        assert form["copy"]["default"] is False
        assert "absolute" in form["to"]["description"]
        assert "RUN@STEP" in form["run"]["description"]


@pytest.mark.slow
def test_the_iam_policy_is_enough(minio_server, minio_location, trainer, monkeypatch):
    import boto3

    bucket, _, prefix = minio_location.removeprefix("s3://").partition("/")
    policy = (PROJECT / "deployments/iam-policy.json").read_text()
    limited = boto3.client("sts", endpoint_url=minio_server.endpoint).assume_role(
        RoleArn="arn:minio:iam:::role/any",
        RoleSessionName="ckptflow",
        Policy=policy.replace("BUCKET", bucket).replace("PREFIX", prefix),
    )["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", limited["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", limited["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", limited["SessionToken"])
    archive = Archive(minio_location)
    trainer.save(10, 20, 30).size = 70_000_000  # sent in parts

    archive.run(trainer.save(40).folder)
    archive.prune(trainer.folder, "--keep-last", 2)
    archive("expire", "exp", "--keep-last", 3, "--apply")
    archive("verify", "--deep")
    archive("restore", "exp", "--to", "back")

    assert archive.stored_names() == names(20, 30, 40)
    assert contents("back") == contents(trainer.folder, "checkpoint-40")
    Archive(f"s3://{bucket}/outside").run(trainer.folder, status=3)


@pytest.mark.slow
def test_two_workers_share_twenty_runs_and_one_is_killed(api, minio_location, start, tmp_path):
    archive = Archive(minio_location)
    trainers = [Trainer(f"runs/{n:02}", seed=n, size=400_000).save(10, 20) for n in range(20)]
    config = f'archive = "{minio_location}"\n[sources.fleet]\npath = "runs/*"\n'
    Path("ckptflow.toml").write_text(config)
    ckptflow("deploy", "--pool", "fleet", "--prefix", "two")
    worker = [*PREFECT, "worker", "start", "--pool", "fleet", "--limit", "1", "--name"]

    def states():
        return [each["status"] for each in api.post("/work_pools/fleet/workers/filter")]

    # The second is held back until the first, whose uploads crawl, has taken the pass.
    slow = start(*worker, "slow", CKPTFLOW_MAX_BANDWIDTH="10kB/s")
    api.post("/work_pools/fleet/workers/heartbeat", name="fast")
    eventually(lambda: states() == ["ONLINE"] * 2, "the first worker")
    first = api.trigger("lifecycle/two-fleet")
    eventually(lambda: api.runs_of("lifecycle/two-fleet", "RUNNING"), "the pass to start")
    start(*worker, "fast")
    [share] = eventually(
        lambda: api.runs_of("upload/two-upload-fleet", "COMPLETED"), "the other share"
    )
    eventually(lambda: api.artifacts(first, "progress"), "an upload in progress")
    slow.kill_all()
    assert 20 <= len(archive.keys("/manifests/")) < 40

    # The automation for killed runs would do this, minutes later.
    api.post(f"/flow_runs/{first['id']}/set_state", state={"type": "CRASHED"}, force=True)
    second = api.ended(api.trigger("lifecycle/two-fleet"))

    assert second["state_name"] == "Completed"
    rows = archive.table("checkpoints")
    assert sorted((row["run"], row["step"]) for row in rows) == [
        (f"{n:02}", step) for n in range(20) for step in (10, 20)
    ]
    for row in rows:
        assert archive.contents(row) == contents(trainers[int(row["run"])].folder, row["name"])
    uploaders = [event["flow_run_id"] for event in archive.table("events", action="archived")]
    assert (len(uploaders), uploaders.count(share["id"])) == (40, 20)


from tests.flows.on_cloud import *  # noqa: E402, F403 - last, on this module's server


@pytest.mark.slow
def test_an_idle_flow_writes_nothing_and_asks_twice_a_run(flows, proxy, tmp_path):
    for name in "abcd":
        Trainer(tmp_path / "runs" / name).save(1)
    flows.lifecycle([str(tmp_path / "runs")], proxy.location)
    proxy.requests.clear()

    flows.lifecycle([str(tmp_path / "runs")], proxy.location)

    assert {request.method for request in proxy.requests} == {"GET"}
    assert len(proxy.requests) <= 2 * 4 + 8
