"""How `tests/fixtures/archive-6f87ceb-*` were made. A released fixture is never regenerated.

It stays as the account of each run's history, and as a pattern for the next release's fixtures:

    python tests/released/freeze.py TREE_OF_6f87ceb TREE_OF_6c1d379 EMPTY_FOLDER

The releases run unchanged, on made-up hosts whose clocks show November 2023. So every claim and
grace period has run out, whenever the tests run.
"""

import bisect
import datetime
import errno
import http.server
import json
import logging
import math
import multiprocessing
import os
import random
import re
import shutil
import socket
import struct
import sys
import tarfile
import tempfile
import time
import traceback
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import questions
from questions import HOME

RELEASE, FIRST_RELEASE, OUT = (Path(each).resolve() for each in sys.argv[1:])
ARCHIVE, JOBS = HOME / "archive", HOME / "jobs"
KILLED = 137
FORK = multiprocessing.get_context("fork")
ticks = [(time.time_ns(), 1_700_000_000)]  # a real time, and the made-up time from then on
folders = {}  # the run folders that are packed, with their host and the flags of their job


def tick(seconds):
    ticks.append((time.time_ns(), math.ceil(time.time()) + seconds))
    time.sleep(0.01)  # file times are coarse
    return ticks[-1][1]


def made_up(real_ns):
    since, then = ticks[bisect.bisect(ticks, (real_ns, 0)) - 1]
    return then + (real_ns - since) / 1e9


def disguise(host):
    from ckptflow.sources import kernel

    born = kernel.birth_ns
    kernel.birth_ns = lambda descriptor: int(made_up(born(descriptor)) * 1e9)
    disguise_process(host)


def disguise_process(host):
    read = Path.read_text
    Path.read_text = lambda path, *a, **k: (
        f"boot-of-{host}" if path.name == "boot_id" else read(path, *a, **k)
    )
    socket.gethostname = lambda: host
    os.environ["CKPTFLOW_HOST"] = host


def before(event, pattern, count=1, *, act=lambda: os._exit(KILLED)):
    """A mishap that strikes as a file is about to get its name (`rename`), or to go (`remove`)."""
    seen = []

    def hook(name, arguments):
        if name == f"os.{event}" and re.search(pattern, str(arguments[event == "rename"])):
            seen.append(name)
            if len(seen) >= count:
                act()

    return hook


def disk_is_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def load(tree):
    for name in [name for name in sys.modules if name.partition(".")[0] == "ckptflow"]:
        del sys.modules[name]
    sys.path.insert(0, str(tree))
    import ckptflow.expectations.runner
    import ckptflow.flows

    for module in (ckptflow, ckptflow.flows, ckptflow.expectations):
        assert Path(module.__file__).resolve().is_relative_to(tree), module.__file__


def ask(*words, host="visitor", mishap=None, first_release=False, archive=ARCHIVE, **settings):
    """One command, in a process of its own."""

    def child():
        os.dup2(out.fileno(), 1), os.dup2(err.fileno(), 2)
        os.environ.update({f"CKPTFLOW_{key.upper()}": value for key, value in settings.items()})
        if first_release:
            load(FIRST_RELEASE)
        (disguise_process if first_release else disguise)(host)
        from ckptflow.cli.main import execute

        if mishap:
            sys.addaudithook(mishap)
        sys.argv = ["ckptflow", *map(str, words), "--archive", str(archive)]
        try:
            sys.exit(execute(sys.argv[1:]))
        except Exception:
            traceback.print_exc()
            sys.exit(99)

    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        (process := FORK.Process(target=child)).start()
        process.join()
        out.seek(0), err.seek(0)
        result = SimpleNamespace(status=process.exitcode, out=out.read(), err=err.read())
    result.json = json.loads(result.out) if "--json" in words else None
    return result


def do(*words, status=0, host="ash", **more):
    tick(20)
    result = ask(*words, host=host, **more)
    assert result.status == status, (words, result)


def killed(mishap, *words, **more):
    do(*words, mishap=mishap, status=KILLED, **more)


def write(folder, files, at):
    builders.write(folder, files)
    for name in files:
        for each in (folder / name, (folder / name).parent):
            os.utime(each, (at, at))


def floats(seed, count):
    values = random.Random(seed).choices([-0.03, -0.01, 0.01, 0.02], k=count)
    return struct.pack(f"<{count}f", *values)


class Job:
    """Saves as the Hugging Face Trainer does, every ten minutes."""

    def __init__(self, run, host="ash", folder=None, *, size=16):
        self.run, self.host, self.size = run, host, size
        self.folder = JOBS / host / (folder or run)
        folders[str(self.folder.relative_to(HOME))] = {"host": host, "flags": ["--name", run]}

    def save(self, *steps, skew=0, nan=False):
        for step in steps:
            now = tick(600)
            head = struct.pack("<f", float("nan")) * 16 if nan else floats(now, 16 + self.size // 2)
            state = {"global_step": step, "log_history": [{"step": step, "eval_loss": 2.0}]}
            files = {
                "config.json": "{}",
                "model.safetensors": tuning.safetensors_of(
                    {"base.weight": floats(self.run, self.size), "head.weight": head}
                ),
                "optimizer.pt": builders.torch_file(builders.OPTIMIZER | {"saved": now}),
                "scheduler.pt": builders.torch_file({"last_epoch": step}),
                "trainer_state.json": json.dumps(state),
            }
            write(self.folder / f"checkpoint-{step}", files, now + skew)
        return self

    def remove(self, *steps):
        for step in steps:
            shutil.rmtree(self.folder / f"checkpoint-{step}")
        return self

    def vanish(self):
        shutil.rmtree(self.folder)
        del folders[str(self.folder.relative_to(HOME))]

    def __call__(self, command, *flags, **more):
        do(command, self.folder, "--name", self.run, *flags, host=self.host, **more)
        return self

    def passed(self, *flags, **more):
        return self("run", "--direct", *flags, **more)

    def train(self, *steps):
        for step in steps:
            self.save(step).passed()
        return self


def rotated(run, *flags, size=16, **more):
    """Five saves, of which the disk has the last two."""
    job = Job(run, size=size).save(10, 20, 30, 40, 50).passed(*flags, **more)
    return job.remove(10, 20, 30).passed(*flags, **more)


def histories():
    job = Job("plain").save(10, 20)
    notes = {"config.yaml": "lr: 0.1\n", "core.1234": "dump", ".env": "TOKEN=made-up\n"}
    write(job.folder, notes, tick(1))
    job.passed().train(30)
    do("verify", "plain", "--sample", "1%")

    Job("restart").train(10, 20, 30, 40).train(25, 35)

    Job("rollback").train(10, 20, 30)
    do("rollback", "rollback", "--step", 10)

    job = Job("rollback-ended").train(10, 20, 30)
    do("rollback", job.run, "--step", 10)
    job("resume").train(15, 25)

    Job("rollback-undone").train(10, 20, 30)
    do("rollback", "rollback-undone", "--step", 10)
    do("rollback", "rollback-undone", "--undo")

    Job("restore-step").train(10, 20, 30)
    do(
        "restore",
        "restore-step",
        "--step",
        20,
        "--to",
        Job("restore-step", "elm").folder,
        host="elm",
    )

    Job("rejected").train(10, 20, 30, 40)
    do("reject", "rejected", "--from-step", 30, "--reason", "bad data")
    do("accept", "rejected", "--step", 30)

    job = Job("rejected-redone").train(10, 20, 30)
    do("reject", job.run, "--from-step", 20)
    job("resume").train(20)

    Job("nan").train(10, 20).save(30, nan=True).passed()

    Job("read-late").save(10, 20).save(30, nan=True).passed(on_bad="ignore")
    do("verify", "read-late", "--deep")

    job = Job("acked").train(10, 20, 30, 40)
    tick(6 * 3600)
    job.train(50)
    do("ack", "acked")

    Job("finished").train(10, 20)
    do("finish", "finished")

    Job("gone").train(10, 20).vanish()
    do("finish", "gone", "--gone")

    Job("moved").train(10, 20).vanish()
    Job("moved", "elm", "elsewhere")("resume").train(30, 40)

    first, second = Job("two-writers"), Job("two-writers", "elm")
    for step in (10, 20, 30):
        first.train(step), second.train(step)

    Job("replaced").train(100, 200, 300).vanish()
    Job("replaced").train(10, 20)

    job = Job("wrong-clock").train(10, 20)
    job.save(30, skew=-86400).passed().save(40, skew=-86400).passed()

    job = Job("edited").train(10, 20)
    write(job.folder / "checkpoint-20", {"README.md": "The good one.\n"}, tick(600))
    job.passed()

    job = Job("copied-back").save(10, 20, 30)
    (job.folder / "checkpoint-10").rename(HOME / "aside")
    job.passed()
    (HOME / "aside").rename(job.folder / "checkpoint-10")
    job.passed()

    job = Job("broken").train(10, 20).save(30)
    os.truncate(weights := job.folder / "checkpoint-30/model.safetensors", 100)
    os.utime(weights, (tick(1),) * 2)
    tick(3600)
    job.passed()

    Job("pruned").train(10, 20, 30)("prune", "--keep-last", 1, "--apply", "--allow-same-disk")

    rotated("expired")
    do("pin", "expired", "--step", 20)
    do("expire", "expired", "--keep-last", 2, "--apply")

    rotated("marked")
    do("expire", "marked", "--keep-last", 2, "--grace", "3d", "--apply")

    # The file is back by now, as after a mount that was away. The record still says damaged.
    Job("damaged").train(10, 20).vanish()
    (weights,) = ARCHIVE.glob("runs/damaged/_data/checkpoint-20-*/*/model.safetensors")
    weights.rename(HOME / "aside")
    do("verify", "damaged", status=1)
    (HOME / "aside").rename(weights)


def layouts():
    job = Job("pointer")
    for step in (10, 20, 30):
        files = nodes.deepspeed(step, 0, 2, step) | nodes.deepspeed(step, 1, 2, step)
        write(job.folder, files, tick(600))
        job.passed()
    write(job.folder, {"latest": "global_step20"}, tick(600))
    job.passed()

    job = Job("tensorflow")
    builders.tf_run(job.folder, [10, 20, 30], start=tick(1800) - 1200)
    support.backdate(job.folder, tick(0))
    for path in job.folder.glob("ckpt-10.*"):
        path.unlink()
    job.passed()

    job = Job("ranks")
    for step, ranks in [(10, (0, 1)), (20, (0, 1)), (30, (0,))]:
        now = tick(600)
        for rank in ranks:
            write(job.folder, nodes.rank_folders(step, rank, 2, (step, rank)), now)
        job.passed()

    job = Job("overwritten")
    for step in (10, 20, 30):
        write(job.folder, {"last.ckpt": builders.lightning_file(step)}, tick(600))
        job.passed()

    job = Job("lightning")
    for version, steps in enumerate([(10, 20), (30, 40)]):
        folder = job.folder / f"lightning_logs/version_{version}"
        write(folder, {"hparams.yaml": "lr: 0.1\n"}, tick(1))
        for step in steps:
            name = f"checkpoints/epoch=0-step={step}.ckpt"
            write(folder, {name: builders.lightning_file(step)}, tick(600))
            job.passed()


def on_nodes(run, layout, *flags):
    """Steps 10 and 20 are whole. Step 30 awaits the second host, which has it on its disk."""
    jobs = [Job(run, "ash"), Job(run, "elm")]
    for node, job in enumerate(jobs):
        folders[str(job.folder.relative_to(HOME))]["flags"] += ["--node", f"{node}/2"]
    for step in (10, 20, 30):
        for node, job in enumerate(jobs if step < 30 else ()):
            job("resume", "--node", f"{node}/2")
        now = tick(600)
        for node, job in enumerate(jobs):
            write(job.folder, layout(step, node, 2, step), now)
            if (step, node) != (30, 1):
                job("archive", "--node", f"{node}/2", *flags)
        if step == 10:
            do("verify", run)


def unfinished():
    Job("uncataloged").train(10).save(20, 30)("archive")
    Job("never-cataloged").save(10, 20)("archive")

    manifest, data = before("rename", "/manifests/"), before("remove", "/_data/")
    Job("upload-killed").train(10).save(20)("archive", mishap=manifest, status=KILLED)
    Job("upload-orphaned").train(10).save(20)("archive", mishap=manifest, status=KILLED).remove(20)
    full = before("rename", "/_data/", act=disk_is_full)
    Job("upload-failed").train(10).save(20).passed(mishap=full, status=3)

    rules = ["--keep-last", 2, "--apply"]
    killed(before("rename", r"\.claim$", 2), "expire", rotated("expiry-undecided").run, *rules)
    killed(data, "expire", rotated("expiry-final").run, *rules)

    job = Job("prune-killed").train(10, 20, 30)
    mishap = before("rename", r"\.ckptflow-pruned")
    job("prune", *rules, "--allow-same-disk", mishap=mishap, status=KILLED)

    Job("forget-killed").train(10, 20).vanish()
    killed(data, "forget", "forget-killed", "--apply")


def first_release():
    """Before all else, since that release drops what it does not know from the list of runs."""
    job = Job("intent-upload").save(10).passed(first_release=True).save(20)
    job.passed(first_release=True, mishap=before("rename", "/manifests/"), status=KILLED)
    rotated("intent-expiry", first_release=True)
    words = ["expire", "intent-expiry", "--keep-last", 2, "--apply"]
    killed(before("remove", "/_data/"), *words, first_release=True)
    Job("upgraded").save(10, 20, 30).passed(first_release=True).train(40)


def second_format():
    job = rotated("compressed", "--compress", size=1 << 14)
    do("expire", job.run, "--keep-last", 3, "--apply")

    Job("mixed", size=1 << 14).train(10).save(20).passed("--compress")

    rotated("slimmed")
    do("pin", "slimmed", "--step", 20)
    do("slim", "slimmed", "--keep-full", 2, "--apply")

    Job("first-name").train(10, 20)
    do("rename", "first-name", "renamed")
    Job("renamed", folder="first-name").train(30)
    Job("first-name", "elm", "newcomer").save(5).passed()

    data, rules = before("remove", "/_data/"), ["--keep-full", 2, "--apply"]
    killed(before("rename", r"\.claim$", 2), "slim", rotated("slim-undecided").run, *rules)
    killed(data, "slim", rotated("slim-final").run, *rules)

    job = rotated("pieces-expiry-final", "--compress", size=1 << 14)
    killed(data, "expire", job.run, "--keep-last", 2, "--apply")

    job = Job("pieces-upload-killed", size=1 << 14).save(10).passed("--compress").save(20)
    job("archive", "--compress", mishap=before("rename", "/manifests/"), status=KILLED)

    def large(step, node, count, mark):
        tensors = {"base.weight": floats(0, 1 << 14), "head.weight": floats(step, 1 << 13)}
        weights = {f"checkpoint-{step}/model.safetensors": tuning.safetensors_of(tensors)}
        return nodes.trainer(step, node, count, mark) | weights

    on_nodes("pieces-nodes", large, "--compress")

    # Last, since the next command that registers a folder would finish it.
    Job("before-rename").train(10, 20)
    killed(before("rename", "/catalog/checkpoints/"), "rename", "before-rename", "rename-killed")
    Job("rename-killed", folder="before-rename")


@contextmanager
def serving(serve):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (process := FORK.Process(target=serve, args=[port])).start()
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.join()


def webhook(port):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()

    http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()


def prefect(port):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    app = ["--factory", "prefect.server.api.server:create_app", "--host", "127.0.0.1"]
    os.execv(sys.executable, [sys.executable, "-m", "uvicorn", *app, "--port", str(port)])


def bucket(port):
    import moto.s3.models
    from moto.server import main

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto.s3.models.utcnow = lambda: datetime.datetime(*time.gmtime(time.time())[:6])
    main(["-H", "127.0.0.1", "-p", str(port)])


def with_servers():
    job = Job("told").save(10, 20).save(30, nan=True)
    with serving(webhook) as url, serving(prefect) as api:
        os.environ["PREFECT_API_URL"] = f"{api}/api"
        for flags in ([], ["--direct"], ["--direct"]):
            job("run", *flags, webhook=url, on_archived='["true"]')

    job = Job("bucket").save(10, 20)
    with serving(bucket) as url:
        import boto3

        client = boto3.client("s3", endpoint_url=url)
        client.create_bucket(Bucket="training")
        for path in sorted(path for path in job.folder.rglob("*") if path.is_file()):
            key = f"bucket/{path.relative_to(job.folder)}"
            client.put_object(Bucket="training", Key=key, Body=path.read_bytes())
        job.vanish()
        os.environ["AWS_ENDPOINT_URL"], closed = url, os.environ["AWS_ENDPOINT_URL"]
        tick(3600)
        do("run", "--direct", "s3://training/bucket")
        os.environ["AWS_ENDPOINT_URL"] = closed


def first_format():
    first_release()
    histories()
    layouts()
    with_servers()
    on_nodes("nodes", nodes.trainer)
    unfinished()


def pack(tarball):
    def neutral(member):
        is_real = member.mtime > ticks[0][0] / 1e9
        mtime = made_up(int(member.mtime * 1e9)) if is_real else member.mtime
        return member.replace(mtime=mtime, uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(tarball, "w:gz") as tar:
        for name in ("archive", "jobs"):
            tar.add(HOME / name, name, filter=neutral)


def answers(tarball):
    """Asked with the real clock, of a fresh copy each time."""

    @contextmanager
    def fresh():
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            questions.unpack(tarball, folder, "archive")
            yield partial(ask, archive=Path(folder, "archive"))

    ticks.append((now := time.time_ns(), now / 1e9))
    found = {"folders": dict(sorted(folders.items()))}
    with fresh() as asking:
        found["rows"], found["rebuilt"] = questions.rows(asking), questions.rebuilt(asking)
    with fresh() as asking:
        shutil.rmtree("archive/catalog")
        found["rebuilt_from_nothing"] = questions.rebuilt(asking)
    runs = sorted({*found["rebuilt"], *(each["flags"][1] for each in folders.values())})
    for name, question in [("restored", questions.restored), ("resumed", questions.resumed)]:
        with fresh() as asking:
            found[name] = {run: question(asking, run) for run in runs}
    with fresh() as asking:
        found["files"] = {
            run: {r["version"]: questions.files_of(asking, run, r) for r in rows if r["archived"]}
            for run, rows in found["rebuilt"].items()
        }
    found["resumed_in_place"] = {}
    for folder, job in found["folders"].items():
        with questions.at_home():
            questions.unpack(tarball, HOME, ("archive", folder))
            found["resumed_in_place"][folder] = questions.resumed_in_place(ask, folder, **job)
    del ticks[-1]
    return found


def as_text(value, depth=0):
    """JSON with a row or an answer on each line."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    if not any(isinstance(each, dict) or (isinstance(each, list) and depth < 2) for each in inner):
        return json.dumps(value)
    lines = [as_text(each, depth + 1) for each in inner]
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {line}" for key, line in zip(value, lines, strict=True)]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return opening + ",".join(f"\n{' ' * depth} {line}" for line in lines) + closing


if __name__ == "__main__":
    assert not any(OUT.iterdir()), "A released fixture is never regenerated."
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for name in [n for n in os.environ if n.startswith(("CKPTFLOW_", "AWS_", "PREFECT_"))]:
            del os.environ[name]
        os.environ.update(
            AWS_EC2_METADATA_DISABLED="true",
            AWS_ACCESS_KEY_ID="testkey123",
            AWS_SECRET_ACCESS_KEY="testsecret123456",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_ENDPOINT_URL="http://127.0.0.1:9",
            DO_NOT_TRACK="1",
            GX_ANALYTICS_ENABLED="false",
            PREFECT_SERVER_ANALYTICS_ENABLED="false",
            PREFECT_UI_ENABLED="false",
            PREFECT_HOME=scratch,
            XDG_STATE_HOME=scratch,
        )
        time.time = lambda: made_up(time.time_ns())  # before a module takes it for a default
        load(RELEASE)
        from tests import support, tuning
        from tests.formats import builders
        from tests.nodes import support as nodes

        for version, fill in [(2, second_format), (1, first_format)]:
            tarball = OUT / f"archive-6f87ceb-v{version}.tar.gz"
            folders.clear()
            with questions.at_home():
                fill()
                assert (
                    json.loads((ARCHIVE / "ckptflow.json").read_text())["format_version"] == version
                )
                pack(tarball)
            (OUT / f"archive-6f87ceb-v{version}.json").write_text(as_text(answers(tarball)) + "\n")
