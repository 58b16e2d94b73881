"""Requests for single objects as ordinary boto3 calls, for when the fast route cannot be built."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any
from urllib.parse import parse_qsl

from botocore.exceptions import ClientError
from urllib3 import HTTPResponse

from ckptflow.stores.checksums import CRC32_HEADER
from ckptflow.stores.s3.route import Body

_PARAMETERS = {
    "Content-Length": "ContentLength",
    "Content-MD5": "ContentMD5",
    "If-Match": "IfMatch",
    "If-None-Match": "IfNoneMatch",
    "Range": "Range",
    "partNumber": "PartNumber",
    "uploadId": "UploadId",
    "x-amz-checksum-mode": "ChecksumMode",
    "versionId": "VersionId",
    "x-amz-request-payer": "RequestPayer",
    "x-amz-server-side-encryption": "ServerSideEncryption",
    "x-amz-server-side-encryption-aws-kms-key-id": "SSEKMSKeyId",
    "x-amz-storage-class": "StorageClass",
    "x-amz-tagging": "Tagging",
    CRC32_HEADER: "ChecksumCRC32",
}
_NUMBERS = ("ContentLength", "PartNumber")


class PlainRoute:
    streams = False  # boto3 goes over a body more than once
    lists = False

    def __init__(self, boto: Any, bucket: str) -> None:
        self._boto, self._bucket = boto, bucket
        self.encrypted = bool(boto.meta.endpoint_url.startswith("https:"))

    def send(
        self, method: str, key: str, query: str, headers: Mapping[str, str], body: Body
    ) -> HTTPResponse:
        given = [*headers.items(), *parse_qsl(query.removeprefix("?"))]
        parameters: dict[str, Any] = {_PARAMETERS[name]: value for name, value in given}
        parameters |= {name: int(parameters[name]) for name in _NUMBERS if name in parameters}
        if body is not None:
            parameters["Body"] = body
        is_part = "PartNumber" in parameters
        call = getattr(self._boto, "upload_part" if is_part else f"{method.lower()}_object")
        try:
            reply = call(Bucket=self._bucket, Key=key, **parameters)
        except ClientError as error:
            return _refusal(error.response)
        described, stream = reply["ResponseMetadata"], reply.get("Body")
        if stream and "ChecksumMode" in parameters:
            # Not past its end, where boto3 would judge it: the store tells a fault from damage.
            stream = BytesIO(stream.read(reply.get("ContentLength")))
        return HTTPResponse(
            stream or BytesIO(),
            described["HTTPHeaders"],
            described["HTTPStatusCode"],
            preload_content=False,
            decode_content=False,
            request_method="GET" if stream else "HEAD",  # only a GET leaves bytes to read
        )


def _refusal(reply: Any) -> HTTPResponse:
    """As the store sent it: boto3 puts the status in the place of a missing code."""
    status, error = reply["ResponseMetadata"]["HTTPStatusCode"], reply.get("Error", {})
    said = error if error.get("Code") != str(status) else {}
    text = "".join(f"<{tag}>{said.get(tag) or ''}</{tag}>" for tag in ("Code", "Message"))
    return HTTPResponse(BytesIO(text.encode()), status=status, preload_content=False)
