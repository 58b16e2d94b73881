"""A trainer's side of a bucket."""

import os
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from ckptflow.sources.locations import open_source
from tests.minio import Server
from tests.servers import client_of
from tests.support import contents


class Bucket:
    """The bucket of a location, on `server` or else on the one that the variables name."""

    def __init__(self, location, server=None):
        self.name = location.split("/")[2]
        self.uri = f"s3://{self.name}"
        self.client = client_of(server or Server(urlsplit(os.environ["AWS_ENDPOINT_URL"]).port))

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, *keys):
        for key in keys:
            self.client.delete_object(Bucket=self.name, Key=key)

    def upload(self, folder, prefix, below="", *, threads=1):
        """In the order of the names, as `aws s3 sync` does. Returns the URI."""
        files = sorted(contents(folder, below).items())
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda file: self.put(f"{prefix}/{file[0]}", file[1]), files))
        return f"{self.uri}/{prefix}"

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=f"{prefix}/"
        )
        return [o["Key"][len(prefix) + 1 :] for page in pages for o in page.get("Contents", ())]

    def contents(self, prefix):
        return {key: self.get(f"{prefix}/{key}") for key in self.keys(prefix)}

    def tops(self, prefix):
        return sorted({key.partition("/")[0] for key in self.keys(prefix)})


class FreshSource:
    """A bucket's source that is opened anew for each call, as each scan does."""

    def __init__(self, bucket):
        self._bucket, self.top = bucket, f"{bucket.uri}/runs/exp"

    def write(self, location, data):
        self._bucket.put(location.removeprefix(f"{self._bucket.uri}/"), data)

    def __getattr__(self, name):
        return getattr(open_source(self.top), name)
