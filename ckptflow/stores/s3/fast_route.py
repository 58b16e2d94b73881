"""Requests for single objects, at a fraction of the processor time of a boto3 call.

boto3 works out the endpoint, the addressing style and the region anew for every call. This route
takes all three from one request that boto3 made and the bucket accepted, redirects followed,
and then goes straight to botocore's signer and connection pool. Those are not public, so this
module may fail to import or to build a route, and the client then takes the plain one.
"""

import os
import re
import socket
from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import quote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSPreparedRequest, AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import NoCredentialsError
from botocore.httpsession import URLLib3Session
from botocore.session import Session
from botocore.utils import get_environ_proxies
from urllib3 import HTTPResponse

from ckptflow.stores.s3.route import MAX_CONNECTIONS, PAYLOAD_HEADER, Body

_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=.*/\d{8}/([^/]*)/s3/aws4_request")


class _Signer(S3SigV4Auth):
    """For headers in a plain dict, already trimmed: botocore's own type is most of its time."""

    def payload(self, request: Any) -> str:
        # The body is left out: its SHA-256 would cost more than all the rest of a transfer.
        return str(request.context["payload"])

    def headers_to_sign(self, request: Any) -> Any:
        return {name.lower(): value for name, value in request.headers.items()}

    def canonical_headers(self, headers_to_sign: Any) -> str:
        return "\n".join(f"{name}:{value}" for name, value in sorted(headers_to_sign.items()))


class FastRoute:
    streams = True

    def __init__(self, session: Session, accepted: AWSPreparedRequest, timeout: float) -> None:
        """`accepted` is a request on the bucket itself."""
        scope = _SCOPE.match(_text(accepted.headers.get("Authorization", "")))
        if scope is None:
            raise ValueError("the bucket takes another kind of signature")
        self._region = scope[1]
        self._base = accepted.url.partition("?")[0].rstrip("/")
        self._agent = _text(accepted.headers.get("User-Agent", ""))
        self._credentials = session.get_credentials()
        address = urlsplit(self._base)
        self.encrypted = address.scheme == "https"
        self._host = address.netloc.rpartition("@")[2].removesuffix(
            ":443" if self.encrypted else ":80"
        )
        bundle: Any = session.get_config_variable("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE")
        # Not the client's pool: its short time to connect would also limit each send.
        self._http = URLLib3Session(
            verify=bundle or True,
            proxies=get_environ_proxies(self._base),
            timeout=cast(Any, timeout),
            max_pool_connections=MAX_CONNECTIONS,
            socket_options=cast(Any, [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]),
        )
        if not self._signs_like_botocore():
            raise ValueError("botocore's signer has changed")

    def send(
        self, method: str, key: str, query: str, headers: Mapping[str, str], body: Body
    ) -> HTTPResponse:
        if self._credentials is None:
            raise NoCredentialsError
        # Frozen anew each time, which is when botocore refreshes them.
        credentials = self._credentials.get_frozen_credentials()
        url = f"{self._base}/{quote(key, safe='/~')}{query}"
        request = self._signed(credentials, method, url, headers, body)
        return cast(HTTPResponse, self._http.send(request).raw)

    def _signed(
        self, credentials: Any, method: str, url: str, headers: Mapping[str, str], body: Any
    ) -> AWSPreparedRequest:
        request: Any = AWSRequest(method, url)
        request.headers = {"Host": self._host, **headers}
        request.context["payload"] = headers.get(PAYLOAD_HEADER, "UNSIGNED-PAYLOAD")
        _Signer(credentials, "s3", self._region).add_auth(request)
        request.headers["User-Agent"] = self._agent
        return AWSPreparedRequest(method, url, request.headers, body, True)

    def _signs_like_botocore(self) -> bool:
        """On a made-up request, which is not sent."""
        credentials, url = Credentials("key", "secret", "token"), f"{self._base}/a%20b?c=d"
        for _ in range(3):  # a signature holds the time, and a second may end between the two
            stock = AWSRequest("PUT", url, {"Host": self._host, "If-Match": "e"}, b"body")
            S3SigV4Auth(credentials, "s3", self._region).add_auth(stock)
            headers = {name: stock.headers[name] for name in ("If-Match", PAYLOAD_HEADER)}
            ours = self._signed(credentials, "PUT", url, headers, b"body")
            if ours.headers["Authorization"] == stock.headers["Authorization"]:
                return True
        return False


def _text(header: str | bytes) -> str:
    return header.decode() if isinstance(header, bytes) else header
