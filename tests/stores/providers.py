"""How the providers' documents say that they differ from MinIO. The proxy plays them.

proxy.provider = Gcs()
"""

import re
import time

from ckptflow.stores.buckets import key_pace

CRC = ("x-amz-checksum", "x-amz-sdk-checksum", "x-amz-trailer")
CONDITIONS = ("if-match", "if-none-match")
SSE = "x-amz-server-side-encryption"


def key_of(request):
    return request.target.partition("?")[0]


def makes_an_object(request):
    query = request.target.partition("?")[2]
    return (request.method, query) in (("PUT", ""), ("POST", "uploads"))


class Provider:
    """MinIO as it is."""

    dropped = ()  # how the names of the request headers that it does not know start
    opaque_etags = None  # a pattern for the hex digits of those that are no MD5
    is_versioned = False
    settings = ""  # what a config needs for it

    def answer(self, request):
        """A status and an error code or a body, to answer in the store's place."""

    def replied(self, request, status, headers, body):
        """The headers and, unless it is an object's, the body that the client gets."""
        if self.opaque_etags:
            headers = {n: self.turned(v) if n == "etag" else v for n, v in headers.items()}
            body = body and self.turned_in(body)
        return headers, body

    def turned(self, etag):
        """Backwards, which undoes itself on the way in."""
        return re.sub(self.opaque_etags, lambda digits: digits[0][::-1], etag)

    def turned_in(self, xml):
        return re.sub(rb"<ETag>.*?</ETag>", lambda e: self.turned(e[0].decode()).encode(), xml)


class Aws(Provider):
    """A Requester Pays bucket whose policy demands a KMS key, with a rule that moves to Glacier."""

    dropped = (SSE,)  # this MinIO has no key service
    opaque_etags = "[0-9a-f]{32}"
    settings = """
        [s3]
        kms_key_id = "alias/checkpoints"
        requester_pays = true
        tags = { kind = "checkpoint data" }
    """

    def __init__(self):
        self.tags, self.cold, self.thaws = {}, {}, []

    def freeze(self, chosen):
        """As a lifecycle rule does, given a test of an object's key and its tags."""
        self.cold |= {key: None for key, tags in self.tags.items() if chosen(key, tags)}

    def let_hours_pass(self):
        self.cold = {key: state and "false" for key, state in self.cold.items()}

    def answer(self, request):
        headers, key = request.headers, key_of(request)
        if headers.get("x-amz-request-payer") != "requester":
            return 403, "AccessDenied"
        encryption = headers.get(SSE), headers.get(f"{SSE}-aws-kms-key-id")
        if makes_an_object(request) and encryption != ("aws:kms", "alias/checkpoints"):
            return 403, "AccessDenied"
        if not makes_an_object(request) and any(encryption):
            return 400, "InvalidArgument"
        if request.target.endswith("?restore"):
            self.thaws.append(key)
            was_asked, self.cold[key] = self.cold[key], "true"
            return (409, "RestoreAlreadyInProgress") if was_asked else (202, b"")
        source = headers.get("x-amz-copy-source")
        read = f"/{source.lstrip('/')}" if source else key if request.method == "GET" else None
        if self.cold.get(read, "false") != "false":
            return 403, "InvalidObjectState"
        return None

    def replied(self, request, status, headers, body):
        key = key_of(request)
        if status == 200 and makes_an_object(request):
            self.tags[key] = request.headers.get("x-amz-tagging")
            self.cold.pop(key, None)
        if key in self.cold:
            headers["x-amz-storage-class"] = "GLACIER"
            if self.cold[key]:
                headers["x-amz-restore"] = f'ongoing-request="{self.cold[key]}"'

        def with_class(item):
            is_cold = f"{key.rstrip('/')}/{item[1].decode()}" in self.cold
            return item[0].replace(b">STANDARD<", b">GLACIER<") if is_cold else item[0]

        body = body and re.sub(rb"<Contents><Key>(.*?)</Key>.*?</Contents>", with_class, body)
        return super().replied(request, status, headers, body)


class _OneWriteASecond(Provider):
    def __init__(self):
        self.written, self.throttled = {}, []

    def answer(self, request):
        since = time.monotonic() - self.written.get(key_of(request), -1e9)
        if request.method == "PUT" and makes_an_object(request) and since < key_pace.INTERVAL:
            self.throttled.append(key_of(request))
            return 429, "TooManyRequests"
        return None

    def replied(self, request, status, headers, body):
        if status == 200 and request.method == "PUT" and makes_an_object(request):
            self.written[key_of(request)] = time.monotonic()
        return super().replied(request, status, headers, body)


class R2(_OneWriteASecond):
    def answer(self, request):
        if request.has("x-amz-tagging") or request.target.endswith("?versioning"):
            return 501, "NotImplemented"
        return super().answer(request)


class Gcs(_OneWriteASecond):
    dropped = CONDITIONS
    opaque_etags = r"[0-9a-f]{32}(?=-\d)"  # an object that was sent in parts has no MD5

    def answer(self, request):
        is_part_copy = request.has("x-amz-copy-source") and "partNumber" in request.target
        if request.has(*CRC) and request.method != "GET" and request.method != "HEAD":
            return 400, "InvalidArgument"
        return (501, "NotImplemented") if is_part_copy else super().answer(request)


class B2(Provider):
    is_versioned = True

    def answer(self, request):
        if request.has("x-amz-tagging"):
            return 400, "InvalidTag"
        return (501, "NotImplemented") if request.has(*CONDITIONS) else None


class Ceph(Provider):
    dropped = CRC

    def answer(self, request):
        if request.has("x-amz-trailer"):
            return 400, "XAmzContentSHA256Mismatch"
        return (412, "PreconditionFailed") if '"' in request.headers.get("if-match", "") else None


PROVIDERS = {"aws": Aws, "r2": R2, "gcs": Gcs, "b2": B2, "ceph": Ceph}
