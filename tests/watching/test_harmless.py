"""`exec` and `watch` never harm the job, and never starve."""

import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ckptflow.errors import TransientStoreError
from ckptflow.settings import S3Options
from ckptflow.stores.locations import open_store
from tests.flows.support import eventually
from tests.proxy import REFUSALS
from tests.support import PROGRAM, Archive, ckptflow, contents
from tests.watching.rewriting import write
from tests.watching.saving import save
from tests.watching.support import job, stored

slow = pytest.mark.slow
MB = 1_000_000


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    for name, value in {"QUIET": 1, "RETRY": 0.3, "LONGEST_RETRY": 0.3, "ALARM": 1}.items():
        monkeypatch.setenv(f"CKPTFLOW_TIMERS__{name}", f"{value}s")


@pytest.fixture
def mount(tmp_path):
    """Mount something on a new folder, or skip the test."""
    points = []

    def mount(name, *command):
        (point := tmp_path / name).mkdir()
        if not shutil.which(command[0]) or subprocess.run([*command, point]).returncode:
            pytest.skip(f"{command[0]} cannot mount here")
        points.append(point)

    yield mount
    for point in points:
        if subprocess.run(["umount", "--lazy", point]).returncode:
            subprocess.run(["fusermount", "-uz", point], check=True)


@pytest.fixture
def disk(mount, monkeypatch, tmp_path):
    """Make `disk/`, and the only other place for a copy, this small."""

    def make(size):
        mount("disk", "mount", "-t", "tmpfs", "-o", f"size={int(size)}", "tmpfs")
        monkeypatch.setenv("TMPDIR", str(tmp_path / "disk"))

    return make


def trainer(call):
    return job(f"from tests.watching.rewriting import *\n{call}")


def versions(archive):
    return len(archive.keys("/manifests/"))


def is_sending(archive, name):
    return any(Path(archive.location).glob(f"runs/**/{name}/.ckptflow-*.tmp"))


def open_below(pids, folder):
    """The files. A folder is open for a moment at each look, which hinders no rotation."""
    found = []
    for link in (each for pid in pids for each in Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):
            if (path := os.readlink(link)) and not os.path.isdir(path):
                found.append(path)
    return [path for path in found if path.startswith(f"{Path(folder).resolve()}/")]


def assert_none_is_torn(archive):
    for key in archive.keys("/manifests/"):
        version = key.rpartition("/")[2].partition(".")[0]
        files = Path(archive.location).glob(f"runs/**/_data/*{version}/**/*.pt")
        marks = {bytes(set(zipfile.ZipFile(each).read("archive/data/0"))) for each in files}
        assert [len(mark) for mark in marks] == [1]


def stop(running):
    """The job, and then what is left of `exec`, whose last pass takes long to start."""
    Path("end").touch()
    running.wait_for("trained")
    running.kill_all()


# A tight disk


@pytest.mark.parametrize(
    ("saves", "keep", "flags"),
    [
        (2.5, 1, []),
        pytest.param(1.5, 0, [], marks=slow),  # it deletes a save before it writes the next
        pytest.param(3.5, 2, ["--compress"], marks=slow),
    ],
)
@pytest.mark.slow
def test_held_files_are_let_go_before_the_disk_is_full(disk, start, saves, keep, flags):
    disk(saves * 4 * MB)
    script = trainer(f"rotate('disk/out', {4 * MB}, keep={keep}, every=0.8, steps=5)")

    running = start(*PROGRAM, "exec", "disk/out", "--max-bandwidth=50kB/s", *flags, "--", *script)

    running.wait_for("trained")


@slow
def test_they_are_let_go_while_the_store_is_silent(disk, start, proxy):
    disk(10 * MB)
    proxy.inject("stall", times=None, method="PUT", match="model.safetensors")
    script = trainer(f"rotate('disk/out', {4 * MB}, keep=1, every=2, steps=4)")
    line = ["exec", "disk/out", "--archive", proxy.location, "--", *script]

    start(*PROGRAM, *line, CKPTFLOW_S3__TIMEOUT="60").wait_for("trained")


@slow
def test_the_backlog_lets_go_too(disk, start, archive):
    disk(30 * MB)
    save(10, "staging", size=8 * MB), save(20, "staging")
    shutil.copytree("staging", "disk/out")
    watcher = start(*PROGRAM, "watch", "disk/out", "--max-bandwidth", "100kB/s")
    eventually(lambda: is_sending(archive, "checkpoint-10"), "the backlog")

    shutil.rmtree("disk/out/checkpoint-10")
    Path("disk/other").write_bytes(bytes(15 * MB))

    eventually(lambda: not open_below(watcher.family(), "disk/out"), "the files to be let go")
    assert stored(archive) == [20]


@slow
@pytest.mark.parametrize("has_another_disk", [False, True])
def test_saves_get_through_a_tight_disk(disk, start, archive, monkeypatch, has_another_disk):
    disk(10 * MB if has_another_disk else 14 * MB)
    if has_another_disk:
        monkeypatch.delenv("TMPDIR")
    script = trainer(f"rotate('disk/out', {4 * MB}, keep=1, every=0.8)")
    running = start(*PROGRAM, "exec", "disk/out", "--max-bandwidth", "1MB/s", "--", *script)

    eventually(lambda: versions(archive) >= 2 or "Error" in running.output, "two saves")

    stop(running)


@slow
@pytest.mark.parametrize(
    "call",
    [
        f"rotate('disk/out', {4 * MB}, keep=1, every=0.8)",
        f"overwrite(['disk/out/last.pt'], {4 * MB}, every=0.8, replace=True)",
        f"overwrite(['disk/out/last.pt'], {5 * MB}, every=0.1)",
    ],
)
def test_it_is_an_error_if_none_can_get_through(disk, start, receiver, call):
    disk(10 * MB)
    line = ["exec", "disk/out", "--max-bandwidth", "500kB/s", "--", *trainer(call)]
    running = start(*PROGRAM, *line, CKPTFLOW_WEBHOOK=receiver.url)

    eventually(lambda: "upload_failed" in receiver.kinds or "Error" in running.output, "the alarm")

    stop(running)
    assert "no room for a copy" in running.output


@slow
@pytest.mark.parametrize(
    ("call", "has_room"),
    [
        (f"rotate('disk/out', {4 * MB}, keep=1, every=0.8)", False),
        (f"rotate('disk/out', {4 * MB}, keep=1, every=0.8)", True),
        (f"overwrite_folder('disk/out/last', {2 * MB}, 0.8, pause=0, anew=False)", True),
    ],
)
def test_one_of_several_hosts_does_the_same(disk, start, monkeypatch, call, has_room):
    disk(10 * MB)
    if has_room:
        monkeypatch.delenv("TMPDIR")
    flags = ["--name", "exp", "--node", "0/2", "--max-bandwidth", "1MB/s"]
    watcher, running = start(*PROGRAM, "watch", "disk/out", *flags), start(*trainer(call))

    said = "exp: archived" if has_room else "no room for a copy"
    eventually(lambda: said in watcher.output, said)

    stop(running)


# A shared file system


@pytest.mark.parametrize(
    "command",
    [
        ["watch"],
        pytest.param(["watch", "--compress"], marks=slow),
        pytest.param(["watch", "--name", "exp", "--node", "0/2"], marks=slow),
        pytest.param(["archive"], marks=slow),
        pytest.param(["run", "--direct"], marks=slow),
    ],
)
def test_rotation_on_a_shared_file_system_meets_no_open_file(mount, start, archive, command):
    save(10, "server", size=12 * MB)
    mount("out", "bindfs", "--no-allow-other", "server")
    running = start(*PROGRAM, *command, "out", "--max-bandwidth", "50kB/s")
    data = Path(archive.location).glob

    def is_under_way():
        return any(each.stat().st_size > 20_000 for each in data("runs/**/.ckptflow-*.tmp"))

    eventually(is_under_way, "the upload")

    assert open_below(running.family(), "out") == []
    shutil.rmtree("out/checkpoint-10")


def test_a_plain_upload_keeps_no_file_open(start, archive):
    save(10, size=12 * MB)
    running = start(*PROGRAM, "archive", "out", "--max-bandwidth", "50kB/s")
    files = Path(archive.location).glob
    eventually(lambda: any(f.stat().st_size > 20_000 for f in files("**/*.tmp")), "the upload")

    assert open_below(running.family(), "out") == []


# The credential service


class Issuer(ThreadingHTTPServer):
    """Stands in for a container's service, an instance's, and STS."""

    def __init__(self):
        keys = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        self.status, self.refused, self.lifetime = 200, 0, timedelta(hours=6)

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                until = (datetime.now(UTC) + self.server.lifetime).strftime("%Y-%m-%dT%H:%M:%SZ")
                fields = {"AccessKeyId": keys[0], "SecretAccessKey": keys[1], "Expiration": until}
                body = json.dumps(fields | {"Token": "", "Version": 1})
                if self.command == "POST":
                    body = "".join(f"<{k}>{v}</{k}>" for k, v in fields.items()) + "<SessionToken/>"
                    for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "Response"):
                        body = f"<{tag}>{body}</{tag}>"
                elif self.path.endswith(("/token", "credentials/")):
                    body = "role"
                if (status := self.server.status) != 200:
                    self.server.refused, body = self.server.refused + 1, "<Error/>"
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.encode())

            do_PUT = do_POST = do_GET

            def log_message(self, *arguments):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, kind):
        url = f"http://127.0.0.1:{self.server_port}"
        fetch = f"import urllib.request as r; print(r.urlopen('{url}/').read().decode())"
        Path("config").write_text(f'[default]\ncredential_process = {sys.executable} -c "{fetch}"')
        return {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""} | {
            "container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": url},
            "instance": {
                "AWS_EC2_METADATA_SERVICE_ENDPOINT": url,
                "AWS_EC2_METADATA_DISABLED": "false",
            },
            "process": {"AWS_CONFIG_FILE": "config"},
            "web identity": {
                "AWS_WEB_IDENTITY_TOKEN_FILE": "config",
                "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/any",
                "AWS_ENDPOINT_URL_STS": url,
            },
            "none": {},
        }[kind]


@pytest.fixture
def issuer(s3_location):
    with Issuer() as issuer:
        yield issuer
        issuer.shutdown()


@pytest.mark.parametrize(
    ("kind", "status"),
    [
        ("instance", 503),
        pytest.param("container", 500, marks=slow),
        pytest.param("container", 404, marks=slow),
        pytest.param("process", 503, marks=slow),
        pytest.param("web identity", 400, marks=slow),
    ],
)
@pytest.mark.slow
def test_the_last_save_waits_for_the_credential_service(issuer, s3_location, start, kind, status):
    script = job("print('ready', flush=True); await_file('go'); save(10)")
    line = ["exec", "out", "--archive", s3_location, "--", *script]
    running = start(*PROGRAM, *line, **issuer.environment(kind), CKPTFLOW_S3__TIMEOUT="1")
    running.wait_for("ready")

    issuer.status = status
    Path("go").touch()
    # More than the two tries that a refusal gets.
    enough = {"instance": 40, "web identity": 20}.get(kind, 12)
    eventually(lambda: issuer.refused > enough or running.process.poll() is not None, "retries")
    issuer.status = 200

    archive = Archive(s3_location)
    eventually(lambda: stored(archive) or running.process.poll() is not None, "the upload")
    assert stored(archive) == [10]


@slow
@pytest.mark.parametrize("kind", ["none", "instance", "container", "process", "web identity"])
def test_credentials_that_never_worked_are_no_outage(issuer, s3_location, start, kind):
    issuer.status = 403

    running = start(*PROGRAM, "watch", "out", "--archive", s3_location, **issuer.environment(kind))

    eventually(lambda: running.process.poll() is not None or "Watching" in running.output, "it")
    assert (running.process.poll(), "credentials" in running.output) == (3, True)


@slow
def test_keys_that_ran_out_during_an_outage_are_transient(issuer, proxy, monkeypatch):
    for name, value in issuer.environment("instance").items():
        monkeypatch.setenv(name, value)
    issuer.lifetime = timedelta(minutes=-1)
    store = open_store(proxy.location, s3=S3Options(timeout=1))
    assert store.get("a") is None

    issuer.status = 503
    monkeypatch.setitem(REFUSALS, "expired", (400, "ExpiredToken"))
    proxy.inject("expired", times=None)

    with pytest.raises(TransientStoreError, match="credential"):
        store.get("a")


# Saves that are overwritten


@pytest.mark.parametrize(
    ("paths", "how"),
    [
        (["out/last.pt"], "every=0.6"),
        pytest.param(["out/last/model.pt", "out/last/optimizer.pt"], "0.2, pause=0.04", marks=slow),
        pytest.param(["out/last.pt"], "every=0.1", marks=slow),
        pytest.param(["out/last.pt"], "every=0.2, truncate=False, pause=0.1", marks=slow),
        pytest.param(["out/last/model.pt", "out/last/optimizer.pt"], "1.2, pause=0.5", marks=slow),
    ],
)
@pytest.mark.slow
def test_saves_that_are_overwritten_get_through_whole(archive, start, paths, how, thorough):
    script = trainer(f"overwrite({paths}, {2 * MB // len(paths)}, {how})")
    running = start(*PROGRAM, "exec", "out", "--max-bandwidth", "1MB/s", "--", *script)
    eventually(Path(paths[-1]).exists, "the first save")
    folders = {path: path.stat().st_mtime_ns for path in {Path("out"), Path(paths[0]).parent}}

    eventually(lambda: versions(archive) >= (3 if thorough else 1), "the saves")

    stop(running)
    assert_none_is_torn(archive)
    assert {path: path.stat().st_mtime_ns for path in folders} == folders
    assert "was not archived" not in running.output


@slow
@pytest.mark.parametrize("anew", [False, True])
@pytest.mark.parametrize("flags", [[], ["--compress"]])
def test_a_folder_that_is_overwritten_gets_through_whole(archive, start, anew, flags):
    script = trainer(f"overwrite_folder('out/last', {2 * MB}, 0.25, pause=0.04, anew={anew})")
    running = start(*PROGRAM, "exec", "out", "--max-bandwidth", "1MB/s", *flags, "--", *script)

    eventually(lambda: versions(archive) >= 2, "the saves")

    stop(running)
    for step in stored(archive):
        back = archive("restore", "out", "--step", step, "--copy", "--to", f"back-{step}").path
        found, expected = contents(back), contents(save(step, "again", 2 * MB))
        assert found.keys() == expected.keys()
        assert found["model.safetensors"] == expected["model.safetensors"]


@slow
def test_a_copy_is_private_and_has_no_name(start, tmp_path):
    (tmp_path / "tmp").mkdir()
    script = trainer(f"overwrite(['out/last.pt'], {2 * MB}, every=0.5)")
    line = ["exec", "out", "--max-bandwidth", "20kB/s", "--", *script]
    running = start(*PROGRAM, *line, TMPDIR=str(tmp_path / "tmp"))

    def copies():
        with suppress(OSError):
            links = (each for pid in running.family() for each in Path(f"/proc/{pid}/fd").glob("*"))
            return [s for s in map(os.stat, links) if s.st_size > 2 * MB and not s.st_nlink]

    assert {status.st_mode & 0o77 for status in eventually(copies, "the copy")} == {0}
    running.kill_all()
    assert (os.listdir("out"), os.listdir("tmp")) == (["last.pt"], [])


@slow
def test_a_save_that_never_rests_is_an_error(start, receiver):
    script = trainer(f"overwrite(['out/last.pt'], {MB}, every=0, pause=0.02)")
    running = start(*PROGRAM, "exec", "out", "--", *script, CKPTFLOW_WEBHOOK=receiver.url)

    eventually(lambda: "upload_failed" in receiver.kinds, "the alarm")

    assert "never whole for long enough" in running.output


@pytest.mark.parametrize(
    ("command", "replace"),
    [
        ("watch", False),
        pytest.param("watch", True, marks=slow),
        pytest.param("archive", False, marks=slow),
        pytest.param("archive", True, marks=slow),
    ],
)
def test_no_warning_when_a_newer_save_takes_its_place(archive, start, command, replace):
    write("out/last.ckpt", 1, 1_500_000)
    running = start(*PROGRAM, command, "out", "--max-bandwidth", "1MB/s")
    eventually(lambda: any(Path(archive.location).glob("runs/**/.ckptflow-*.tmp")), "the upload")

    write("out/last.ckpt", 2, 1000, replace=replace)

    running.wait_for("kB)" if command == "watch" else "last.ckpt")
    assert command == "watch" or running.process.wait() == 0
    assert "not archived" not in running.output
    assert "warning:" not in running.output
    back = ckptflow("restore", "out", "--to", "back", "--archive", archive.location).path
    assert back.read_bytes() == Path("out/last.ckpt").read_bytes()
