"""A real MinIO server on loopback, for the tests and the benchmarks."""

import os
import shutil
import socket
import ssl
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

ACCESS_KEY = "testkey123"
SECRET_KEY = "testsecret123456"
PROJECT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Server:
    port: int
    ca_bundle: Path | None = None
    keys: tuple[str, str] = (ACCESS_KEY, SECRET_KEY)

    @property
    def endpoint(self):
        return f"{'https' if self.ca_bundle else 'http'}://127.0.0.1:{self.port}"

    @property
    def environment(self):
        """The variables that point an S3 client at this server."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.keys[0],
            "AWS_SECRET_ACCESS_KEY": self.keys[1],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            **({"AWS_CA_BUNDLE": str(self.ca_bundle)} if self.ca_bundle else {}),
        }

    def client(self):
        import boto3

        return boto3.Session(*self.keys, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint, verify=self.ca_bundle and str(self.ca_bundle)
        )


def find_minio():
    """The path of the server's program, or None."""
    candidates = [os.environ.get("MINIO_BINARY"), "minio", str(PROJECT / ".tools/bin/minio")]
    return next(filter(None, map(shutil.which, filter(None, candidates))), None)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def running_minio(folder, *, tls=False, region=None):
    """Yield a `Server` that keeps its data, certificate and log in `folder`."""
    folder = Path(folder)
    certificates = folder / "certs"
    certificates.mkdir(parents=True, exist_ok=True)
    ca_bundle = _make_certificate(certificates) if tls else None
    environment = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        **({"MINIO_SITE_REGION": region} if region else {}),
    }
    log = folder / "minio.log"
    for _ in range(3):  # another process can take the port before MinIO binds it
        server = Server(free_port(), ca_bundle)
        command = [find_minio(), "server", folder / "data", "--certs-dir", certificates]
        command += ["--address", f"127.0.0.1:{server.port}", "--quiet"]
        with log.open("ab") as output:
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            if _comes_up(server, process):
                yield server
                return
        finally:
            process.kill()
            process.wait()
    raise RuntimeError(f"MinIO did not start:\n{log.read_text()}")


def _make_certificate(folder):
    certificate = folder / "public.crt"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    command += " -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", folder / "private.key", "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return certificate


def _comes_up(server, process):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        if server.ca_bundle:
            context = ssl.create_default_context(cafile=server.ca_bundle)
            connection = HTTPSConnection("127.0.0.1", server.port, timeout=5, context=context)
        else:
            connection = HTTPConnection("127.0.0.1", server.port, timeout=5)
        try:
            connection.request("GET", "/minio/health/cluster")
            if connection.getresponse().status == 200:
                return True
        except (OSError, HTTPException):
            pass
        finally:
            connection.close()
        time.sleep(0.05)
    return False
