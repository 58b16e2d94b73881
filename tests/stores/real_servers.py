"""SeaweedFS, Garage and Ceph RGW on loopback, each with one node and its data in a folder."""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError

from tests.minio import ACCESS_KEY, PROJECT, SECRET_KEY, Server, running_minio


def program(name):
    found = shutil.which(name) or shutil.which(PROJECT / ".tools/bin" / name)
    assert found, f"{name} is not installed; `make test-stores` installs it"
    return found


class _Processes(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.log = Path(folder), Path(folder, "server.log")
        self._options = {"cwd": folder, "env": {"HOME": str(folder), "PATH": os.environ["PATH"]}}

    def start(self, name, *arguments):
        with self.log.open("ab") as log:
            command = [program(name), *map(str, arguments)]
            process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        self.callback(process.wait)
        self.callback(process.kill)

    def run(self, name, *arguments):
        command = [program(name), *map(str, arguments)]
        return subprocess.run(
            command, check=True, capture_output=True, text=True, timeout=120, **self._options
        ).stdout

    def until(self, attempt):
        deadline = time.monotonic() + 180
        while True:
            try:
                return attempt()
            except (subprocess.CalledProcessError, BotoCoreError, ClientError) as error:
                said = f"{error} {getattr(error, 'stderr', '')}\n{self.log.read_text()[-3000:]}"
                assert time.monotonic() < deadline, said
                time.sleep(0.5)

    def serving(self, server):
        client = server.client()
        self.until(lambda: client.create_bucket(Bucket="first"))
        self.until(lambda: client.put_object(Bucket="first", Key="ready", Body=b"yes"))
        return server


def _ports(number):
    with ExitStack() as held:
        sockets = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(number)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def seaweedfs(folder):
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, _ports(len(names)), strict=True))
    flags = f"""
        -dir={folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.ip.bind=127.0.0.1 -master.telemetry=false
        -s3 -s3.config={folder}/s3.json -s3.port.iceberg=0 -volume.max=2000
        -master.volumeSizeLimitMB=256 -filer.localSocket=filer.sock -s3.localSocket=s3.sock
    """
    with _Processes(folder) as processes:
        processes.start("weed", "server", *flags.split(), *(f"-{n}={p}" for n, p in ports.items()))
        yield processes.serving(Server(ports["s3.port"]))


@contextmanager
def garage(folder):
    port, rpc = _ports(2)
    (folder / "garage.toml").write_text(f"""
        metadata_dir = "{folder}/meta"
        data_dir = "{folder}/data"
        db_engine = "sqlite"
        replication_factor = 1
        rpc_bind_addr = "127.0.0.1:{rpc}"
        rpc_public_addr = "127.0.0.1:{rpc}"
        rpc_secret = "{"0" * 64}"
        [s3_api]
        s3_region = "us-east-1"
        api_bind_addr = "127.0.0.1:{port}"
    """)
    with _Processes(folder) as processes:

        def ask(*words):
            return processes.run("garage", "-c", "garage.toml", *words)

        processes.start("garage", "-c", "garage.toml", "server")
        processes.until(lambda: ask("status"))
        ask("layout", "assign", "-z", "here", "-c", "10G", ask("node", "id", "-q")[:16])
        ask("layout", "apply", "--version", "1")
        keys = ("GK" + "0" * 24, "1" * 64)  # it takes no other form
        ask("key", "import", "--yes", *keys)
        ask("key", "allow", "--create-bucket", keys[0])
        yield processes.serving(Server(port, keys=keys))


@contextmanager
def ceph(folder):
    """One monitor and one OSD that keeps its objects in memory. No manager, so no telemetry."""
    (port, monitor), cluster = _ports(2), uuid.uuid4()
    (folder / "ceph.conf").write_text(f"""
[global]
fsid = {cluster}
mon host = v2:127.0.0.1:{monitor}
public addr = 127.0.0.1
cluster addr = 127.0.0.1
auth cluster required = none
auth service required = none
auth client required = none
ms mon client mode = crc
run dir = {folder}
crash dir = {folder}
admin socket =
log file = {folder}/server.log
mon cluster log file = /dev/null
mon data = {folder}/mon
mon data avail crit = 0
osd data = {folder}/osd
osd objectstore = memstore
memstore device bytes = {8 << 30}
osd pool default size = 1
osd pool default pg num = 4
osd pool default pgp num = 4
osd crush chooseleaf type = 0
rgw data = {folder}
rgw frontends = beast endpoint=127.0.0.1:{port}
rgw thread pool size = 32
""")
    (folder / "osd").mkdir()
    with _Processes(folder) as processes:
        config, osd = ("-c", folder / "ceph.conf"), uuid.uuid4()
        address = f"[v2:127.0.0.1:{monitor}]"
        processes.run("monmaptool", "--create", "--fsid", cluster, "--addv", "a", address, "map")
        processes.run("ceph-mon", *config, "--mkfs", "-i", "a", "--monmap", "map")
        processes.start("ceph-mon", *config, "-f", "-i", "a", "--public-addrv", address)
        processes.until(lambda: processes.run("ceph", *config, "osd", "new", osd))
        processes.run("ceph-osd", *config, "--mkfs", "-i", "0", "--osd-uuid", osd)
        processes.start("ceph-osd", *config, "-f", "-i", "0")
        user = f"user create --uid test --display-name test --access-key {ACCESS_KEY}"
        processes.run("radosgw-admin", *config, *user.split(), "--secret", SECRET_KEY)
        processes.start("radosgw", *config, "-f")
        yield processes.serving(Server(port))


SERVERS = {"minio": running_minio, "seaweedfs": seaweedfs, "garage": garage, "ceph": ceph}
