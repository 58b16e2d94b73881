"""AWS Signature Version 4 for S3, without the request objects that are most of botocore's time."""

import functools
import hashlib
import hmac
from collections.abc import Mapping

from botocore.credentials import ReadOnlyCredentials

from ckptflow.stores.s3.route import PAYLOAD_HEADER

_ALGORITHM = "AWS4-HMAC-SHA256"


def signed(
    credentials: ReadOnlyCredentials,
    region: str,
    now: str,
    method: str,
    target: str,
    headers: Mapping[str, str],
) -> dict[str, str]:
    """The headers to send. `target` is the path and the query, both quoted."""
    # The body is left out: its SHA-256 would cost more than all the rest of a transfer.
    sent = {PAYLOAD_HEADER: "UNSIGNED-PAYLOAD", **headers, "X-Amz-Date": now}
    if credentials.token:
        sent["X-Amz-Security-Token"] = credentials.token
    path, _, query = target.partition("?")
    pairs = sorted(pair.partition("=")[::2] for pair in query.split("&") if pair)
    fields = sorted([(name.lower(), " ".join(value.split())) for name, value in sent.items()])
    names = ";".join([name for name, _ in fields])
    lines = [method, path, "&".join(map("=".join, pairs)), *map(":".join, fields), "", names]
    digest = hashlib.sha256("\n".join([*lines, sent[PAYLOAD_HEADER]]).encode()).hexdigest()
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    signature = _keyed(credentials.secret_key, scope).copy()
    signature.update(f"{_ALGORITHM}\n{now}\n{scope}\n{digest}".encode())
    sent["Authorization"] = (
        f"{_ALGORITHM} Credential={credentials.access_key}/{scope}, "
        f"SignedHeaders={names}, Signature={signature.hexdigest()}"
    )
    return sent


@functools.lru_cache(8)
def _keyed(secret: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
