"""The SDK's clients. Each has a small pool of connections, so each request borrows one."""

import functools
import os
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import google.auth
from google.auth.credentials import Credentials
from google.cloud.storage import Client

from ckptflow.stores.buckets.sdk_bucket import silence, surroundings


class Clients:
    def __init__(self) -> None:
        silence("google.auth")
        silence("google.cloud.storage")
        # Or each client would ask for the bucket's settings, in a thread of its own, for traces.
        os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
        self._credentials: Credentials | None = None  # the SDK sends none to an emulator
        if not os.environ.get("STORAGE_EMULATOR_HOST"):
            # It is about quotas of APIs that are billed to the caller, which this one is not.
            warnings.filterwarnings("ignore", "Your application has authenticated using end user")
            self._credentials, _ = google.auth.default(scopes=Client.SCOPE)
        self._idle = deque([self._new()])
        self.is_encrypted: bool = self._idle[0].api_endpoint.startswith("https:")

    @contextmanager
    def borrowed(self) -> Iterator[Client]:
        try:
            client = self._idle.pop()
        except IndexError:
            client = self._new()
        try:
            yield client
        finally:
            self._idle.append(client)

    def _new(self) -> Client:
        return Client(project=None, credentials=self._credentials)


def clients() -> Clients:
    variables = ("GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST", "API_ENDPOINT_OVERRIDE")
    return _cached(surroundings(*variables))


@functools.lru_cache(maxsize=4)
def _cached(_: object) -> Clients:
    return Clients()
