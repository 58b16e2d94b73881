"""The SDK's client for the account that the variables name, as they do for Azure's own tools."""

import functools
import os
import re
from typing import Any

import requests
from azure.core.credentials import AccessToken, AzureNamedKeyCredential, AzureSasCredential
from azure.core.pipeline.transport import RequestsTransport
from azure.storage.blob import BlobServiceClient
from requests.adapters import HTTPAdapter

from ckptflow.stores.buckets.sdk_bucket import silence, surroundings

_CONNECTIONS = 256


class SetUpError(Exception):
    """What is wrong with the variables, and the remedy."""


class NoTokenError(Exception):
    pass


class _Identity:
    """The default chain, whose failures cannot otherwise be told from the store's."""

    def __init__(self) -> None:
        self._chain: Any = None

    def get_token(self, *scopes: str, **options: Any) -> AccessToken:
        try:
            import azure.identity  # it is slow to load

            self._chain = self._chain or azure.identity.DefaultAzureCredential()
            token: AccessToken = self._chain.get_token(*scopes, **options)
        except ImportError:
            raise SetUpError("azure-identity is missing. Install the extra `azure`.") from None
        except Exception as error:
            raise NoTokenError from error
        return token


def service() -> BlobServiceClient:
    return _cached(surroundings("AZURE_"))


@functools.lru_cache(maxsize=4)
def _cached(_: object) -> BlobServiceClient:
    silence("azure")
    silence("msal")
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=_CONNECTIONS))
    options: dict[str, Any] = {
        "transport": RequestsTransport(session=session, connection_data_block_size=1 << 20),
        "retry_total": 0,
        "user_agent": "ckptflow",
    }
    if text := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        try:
            return BlobServiceClient.from_connection_string(text, **options)
        except ValueError:
            raise SetUpError(
                "AZURE_STORAGE_CONNECTION_STRING is malformed. Copy it from the account's "
                "access keys."
            ) from None
    account = _first("ACCOUNT", "ACCOUNT_NAME")
    if not re.fullmatch("[a-z0-9]{3,24}", account):
        raise SetUpError(
            "no storage account is named. Set AZURE_STORAGE_ACCOUNT to its bare name, or set "
            "AZURE_STORAGE_CONNECTION_STRING."
        )
    credential: Any = _Identity()
    if key := _first("KEY", "ACCOUNT_KEY"):
        credential = AzureNamedKeyCredential(account, key)
    elif signature := _first("SAS_TOKEN"):
        credential = AzureSasCredential(signature)
    url = _first("SERVICE_ENDPOINT") or f"https://{account}.blob.core.windows.net"
    try:
        return BlobServiceClient(url, credential, **options)
    except ValueError:
        raise SetUpError(
            "AZURE_STORAGE_SERVICE_ENDPOINT is not valid. Give it the form https://host."
        ) from None


def _first(*names: str) -> str:
    return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)), "")
