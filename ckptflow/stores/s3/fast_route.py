"""Listings and requests for single objects, at a fraction of boto3's processor time.

boto3 works out the endpoint, the addressing style and the region anew for every call. This route
takes all three from one request that boto3 made and the bucket accepted, redirects followed,
and then signs and sends by itself. What it uses of botocore is not public, so this module may
fail to import or to build a route, and the client then takes the plain one.
"""

import os
import re
import socket
import time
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

from ckptflow.stores.s3.route import MAX_CONNECTIONS, PAYLOAD_HEADER, Body, Response
from ckptflow.stores.s3.signing import signed
from ckptflow.stores.s3.wire import Wire

_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=.*/\d{8}/([^/]*)/s3/aws4_request")


class FastRoute:
    streams = lists = True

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
        self._path = address.path
        self._wire = Wire(self._base, timeout, bundle)
        self._by_proxy = None
        if address.scheme in (proxies := get_environ_proxies(self._base)):
            # Not the client's pool: its short time to connect would also limit each send.
            self._by_proxy = URLLib3Session(
                verify=bundle or True,
                proxies=proxies,
                timeout=cast(Any, timeout),
                max_pool_connections=MAX_CONNECTIONS,
                socket_options=cast(Any, [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]),
            )
        if not self._signs_like_botocore():
            raise ValueError("botocore signs differently")

    def send(
        self, method: str, key: str, query: str, headers: Mapping[str, str], body: Body
    ) -> Response:
        if self._credentials is None:
            raise NoCredentialsError
        # Frozen anew each time, which is when botocore refreshes them.
        credentials = self._credentials.get_frozen_credentials()
        below = f"/{quote(key, safe='/~')}" if key or not self._path else ""
        target, now = self._path + below + query, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        sent = signed(credentials, self._region, now, method, target, self._with_host(headers))
        sent["User-Agent"] = self._agent
        if self._by_proxy is None:
            return self._wire.send(method, target, sent, body)
        url = self._base + below + query
        request = AWSPreparedRequest(method, url, cast(Any, sent), cast(Any, body), True)
        return cast(Response, self._by_proxy.send(request).raw)

    def _with_host(self, headers: Mapping[str, str]) -> dict[str, str]:
        return {"Host": self._host, **headers}

    def _signs_like_botocore(self) -> bool:
        """On a made-up request, which is not sent."""
        credentials, below = Credentials("key", "secret", "token"), "/a%20b?e=f&c-c=%2F&c=d"
        given = self._with_host({"If-Match": " e  f"})
        stock = AWSRequest("PUT", self._base + below, given, b"body")
        S3SigV4Auth(credentials, "s3", self._region).add_auth(stock)
        given[PAYLOAD_HEADER], now = stock.headers[PAYLOAD_HEADER], stock.headers["X-Amz-Date"]
        frozen = credentials.get_frozen_credentials()
        ours = signed(frozen, self._region, now, "PUT", self._path + below, given)
        return bool(ours["Authorization"] == stock.headers["Authorization"])


def _text(header: str | bytes) -> str:
    return header.decode() if isinstance(header, bytes) else header
