"""The servers for gs:// and az://, and a user's own side of a bucket on one of them."""

import base64
import os
import re
import shutil
import subprocess
import time
import uuid
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from azure.storage.blob import ContainerClient, ContentSettings
from google.auth.credentials import AnonymousCredentials
from google.cloud.storage import Client

from tests.minio import PROJECT
from tests.sources.buckets import Bucket

ACCOUNT, KEY = "testaccount", base64.b64encode(b"testsecret123456").decode()


@contextmanager
def azurite(folder):
    program = shutil.which(PROJECT / ".tools/azurite/node_modules/.bin/azurite-blob")
    assert program, "Azurite is not installed; `make test-stores` installs it"
    flags = """--blobHost 127.0.0.1 --blobPort 0 --inMemoryPersistence --silent
        --disableTelemetry --skipApiVersionCheck"""
    variables = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    log = Path(folder, "server.log")
    with log.open("wb") as out:
        process = subprocess.Popen(
            [program, *flags.split()], stdout=out, stderr=out, cwd=folder, env=variables
        )
    try:
        deadline = time.monotonic() + 180
        while not (found := re.search(r"listens on http://127.0.0.1:(\d+)\s", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield SimpleNamespace(port=int(found[1]))
    finally:
        process.kill()
        process.wait()


class _Place(Bucket):
    """A new bucket. Its own requests go straight to the server."""

    def __init__(self, server):
        self.server, self.name = server, f"test-{uuid.uuid4().hex[:12]}"
        self.uri = f"{self.scheme}://{self.name}"
        self.location = f"{self.uri}/team/archive"

    def point_at(self, port, monkeypatch):
        monkeypatch.setenv(self.variable, self.address(port))

    def keys(self, prefix):
        return [name[len(prefix) + 1 :] for name in self.names(f"{prefix}/")]


class GcsPlace(_Place):
    scheme, variable, cool_class = "gs", "STORAGE_EMULATOR_HOST", "NEARLINE"
    part_request = {"method": "POST", "match": "uploadType"}  # noqa: RUF012
    commit_request = {"method": "POST", "match": "/compose"}  # noqa: RUF012

    def __init__(self, server):
        super().__init__(server)
        os.environ["DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA"] = "true"
        options = {"api_endpoint": self.address(server.port)}
        client = Client("test", AnonymousCredentials(), client_options=options)
        self.sdk = client.create_bucket(self.name)

    def address(self, port):
        return f"http://127.0.0.1:{port}"

    def put(self, key, data, encoding=None):
        blob = self.sdk.blob(key)
        if encoding:
            blob.content_encoding = encoding
        blob.upload_from_string(data)

    def get(self, key):
        return self.sdk.blob(key).download_as_bytes()

    def delete(self, *keys):
        self.sdk.delete_blobs([*keys])

    def names(self, prefix):
        return [blob.name for blob in self.sdk.list_blobs(prefix=prefix)]

    def class_of(self, key):
        return self.sdk.get_blob(key).storage_class

    def unfinished(self):
        return len({n.rpartition("/")[0] for n in self.names("") if ".ckptflow-uploads/" in n})


class AzurePlace(_Place):
    scheme, variable, cool_class = "az", "AZURE_STORAGE_CONNECTION_STRING", "Cool"
    part_request = {"method": "PUT", "match": "comp=block&"}  # noqa: RUF012
    commit_request = {"method": "PUT", "match": "comp=blocklist"}  # noqa: RUF012

    def __init__(self, server):
        super().__init__(server)
        self.sdk = ContainerClient.from_connection_string(self.address(server.port), self.name)
        self.sdk.create_container()

    def address(self, port):
        endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
        return f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={endpoint}"

    def put(self, key, data, encoding=None):
        settings = ContentSettings(content_encoding=encoding)
        self.sdk.upload_blob(key, data, overwrite=True, content_settings=settings)

    def get(self, key):
        return self.sdk.download_blob(key).readall()

    def delete(self, *keys):
        for key in keys:
            self.sdk.delete_blob(key)

    def names(self, prefix):
        return [blob.name for blob in self.sdk.list_blobs(prefix or None)]

    def class_of(self, key):
        return self.sdk.get_blob_client(key).get_blob_properties().blob_tier

    def unfinished(self):
        return len([*self.sdk.list_blobs(include=["uncommittedblobs"])]) - len(self.names(""))
