"""The folders and servers that the benchmarks share."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.minio import ACCESS_KEY, SECRET_KEY, running_minio
from tests.proxy import Proxy

GIB = 1 << 30


@dataclass
class Bench:
    scratch: Path  # sources, restores and folder archives
    server_scratch: Path  # MinIO's data
    repeats: int
    scale: float
    other: str | None = None  # a checkout to compare with

    def scaled(self, number: int) -> int:
        return max(1, round(number * self.scale))

    @contextmanager
    def minio(self, *, tls: bool = False, latency: float = 0) -> Iterator["Buckets"]:
        """A server at which ckptflow, s5cmd and rclone all point."""
        folder = self.server_scratch / uuid.uuid4().hex
        before = dict(os.environ)
        try:
            with running_minio(folder, tls=tls) as server, Proxy(server.port, latency) as proxy:
                endpoint = proxy.endpoint if latency else server.endpoint
                os.environ.update(
                    server.environment,
                    AWS_ENDPOINT_URL=endpoint,
                    S3_ENDPOINT_URL=endpoint,
                    RCLONE_CONFIG=os.devnull,
                    RCLONE_CONFIG_S3_TYPE="s3",
                    RCLONE_CONFIG_S3_PROVIDER="Minio",
                    RCLONE_CONFIG_S3_ENDPOINT=endpoint,
                    RCLONE_CONFIG_S3_ACCESS_KEY_ID=ACCESS_KEY,
                    RCLONE_CONFIG_S3_SECRET_ACCESS_KEY=SECRET_KEY,
                )
                if server.ca_bundle:
                    os.environ["RCLONE_CA_CERT"] = str(server.ca_bundle)
                yield Buckets(server.client(), folder / "data")
        finally:
            os.environ.clear()
            os.environ.update(before)
            shutil.rmtree(folder, ignore_errors=True)


class Buckets:
    NAME = "bench"

    def __init__(self, client, data: Path) -> None:
        self._client, self._data = client, data
        client.create_bucket(Bucket=self.NAME)

    def size(self, prefix: str) -> int:
        pages = self._client.get_paginator("list_objects_v2")
        found = pages.paginate(Bucket=self.NAME, Prefix=f"{prefix}/")
        return sum(found.search("Contents[].Size"))

    def empty(self) -> None:
        """On MinIO's disk: deleting through it would leave it busy during the next timing."""
        for folder in (self._data / self.NAME).iterdir():
            shutil.rmtree(folder)
        for folder in (self._data / ".minio.sys/tmp/.trash").iterdir():
            shutil.rmtree(folder, ignore_errors=True)


def remove(*folders: Path) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
