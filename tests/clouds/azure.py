"""A stand-in for Azure's blob service, where Azurite is not installed or has no such feature.

It checks no signature. It can have a hierarchical namespace, and a thaw lasts until it is ended.
"""

import base64
import hashlib
import re
from dataclasses import dataclass, field
from email.utils import formatdate
from urllib.parse import quote, unquote

from tests.clouds.stand_in import Refusal, StandIn, ranged

XML = {"Content-Type": "application/xml"}


def _refusal(status, code):
    body = f"<Error><Code>{code}</Code><Message>Refused</Message></Error>"
    return Refusal(status, XML | {"x-ms-error-code": code}, body.encode())


def _md5(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


@dataclass
class _Blob:
    data: bytes
    headers: dict
    blocks: dict = field(default_factory=dict)

    @property
    def is_archived(self):
        return self.headers.get("x-ms-access-tier") == "Archive"

    @property
    def is_folder(self):
        return "x-ms-meta-hdi_isfolder" in self.headers


class Azure(StandIn):
    is_hierarchical = False
    is_versioned = False

    def __init__(self):
        super().__init__()
        self.containers, self._writes = {}, 0  # the blobs and the staged blocks, by name

    def end_thaws(self):
        for blobs, _ in self.containers.values():
            for blob in blobs.values():
                if blob.headers.pop("x-ms-archive-status", None):
                    blob.headers["x-ms-access-tier"] = "Cool"

    def answer(self, request):
        if self.token and request.headers["authorization"] != f"Bearer {self.token}":
            raise _refusal(403, "AuthenticationFailed")
        name, _, key = unquote(request.path).split("/", 2)[2].partition("/")
        operation = request.method, request.query.get("comp")
        if not name:
            policy = "<Enabled>true</Enabled><Days>7</Days>"
            policy = f"<DeleteRetentionPolicy>{policy}</DeleteRetentionPolicy>"
            return (
                200,
                XML,
                f"<StorageServiceProperties>{policy}</StorageServiceProperties>".encode(),
            )
        if not key and operation == ("PUT", None):
            self.containers[name] = ({}, {})
            return 201, {}, b""
        if name not in self.containers:
            raise _refusal(404, "ContainerNotFound")
        blobs, staged = self.containers[name]
        if not key:
            return self._list(blobs, staged, request.query)
        if (request.headers["content-md5"] or _md5(request.body)) != _md5(request.body):
            raise _refusal(400, "Md5Mismatch")
        blob = blobs.get(key)
        if blob and blob.is_archived and operation[1] in ("block", "blocklist"):
            raise _refusal(409, "BlobArchived")
        if operation == ("GET", "blocklist") and (blob or key in staged):
            blocks = "".join(
                f"<Block><Name>{label}</Name><Size>{len(data)}</Size></Block>"
                for label, data in staged.get(key, {}).items()
            )
            body = f"<BlockList><UncommittedBlocks>{blocks}</UncommittedBlocks></BlockList>"
            return 200, XML, body.encode()
        if not blob and (request.method != "PUT" or operation[1] == "tier"):
            raise _refusal(404, "BlobNotFound")
        if request.headers["if-match"] not in (None, blob and blob.headers["ETag"]):
            raise _refusal(412, "ConditionNotMet")
        if request.headers["if-none-match"] and blob:
            raise _refusal(409, "BlobAlreadyExists")
        match operation:
            case "HEAD", None:
                return 200, blob.headers | {"Content-Length": len(blob.data)}, b""
            case "GET", None:
                if blob.is_archived:
                    raise _refusal(409, "BlobArchived")
                wanted = request.headers["x-ms-range"]
                status, headers, data = ranged(blob.data, wanted, _refusal(416, "InvalidRange"))
                return status, blob.headers | headers, data
            case "DELETE", None:
                del blobs[key]
                staged.pop(key, None)
                return 202, {}, b""
            case "PUT", "tier":
                if "x-ms-archive-status" in blob.headers:
                    raise _refusal(409, "BlobBeingRehydrated")
                blob.headers["x-ms-archive-status"] = "rehydrate-pending-to-cool"
                return 202, {}, b""
            case "PUT", "block":
                staged.setdefault(key, {})[request.query["blockid"]] = request.body
                return 201, {}, b""
            case "PUT", "blocklist":
                known = (blob.blocks if blob else {}) | staged.get(key, {})
                labels = re.findall("<Latest>(.*?)<", request.body.decode())
                if not known.keys() >= {*labels}:
                    raise _refusal(400, "InvalidBlockList")
                blocks = {label: known[label] for label in labels}
                blob = self._new(b"".join(map(known.get, labels)), request.headers, blocks)
            case _:
                blob = self._new(request.body, request.headers, {})
        blobs[key] = blob
        staged.pop(key, None)
        while self.is_hierarchical and (key := key.rpartition("/")[0]):
            blobs.setdefault(key, self._new(b"", {"x-ms-meta-hdi_isfolder": "true"}, {}))
        return 201, {"ETag": blob.headers["ETag"]}, b""

    def _new(self, data, given, blocks):
        self._writes += 1
        kept = ("x-ms-meta-", "x-ms-access-tier", "x-ms-blob-content-md5", "x-ms-blob-type")
        headers = {"x-ms-blob-type": "BlockBlob"}
        headers |= {name: value for name, value in given.items() if name.startswith(kept)}
        headers |= {"ETag": f'"0x{self._writes:X}"', "Last-Modified": formatdate(usegmt=True)}
        if encoding := given.get("x-ms-blob-content-encoding"):
            headers["Content-Encoding"] = encoding
        if self.is_versioned:
            headers["x-ms-version-id"] = str(self._writes)
        return _Blob(data, headers, blocks)

    def _list(self, blobs, staged, query):
        if "uncommittedblobs" in query.get("include", ""):
            blobs = {key: self._new(b"", {}, {}) for key in staged} | blobs
        delimiter, start = query.get("delimiter"), bytes.fromhex(query.get("marker", "")).decode()
        keys = [key + "/" * bool(delimiter and blob.is_folder) for key, blob in blobs.items()]
        names, folders, token = self.page(keys, query.get("prefix", ""), delimiter, start)
        body = [f"<BlobPrefix>{_named(folder)}</BlobPrefix>" for folder in folders]
        for name in filter(blobs.get, names):
            blob, headers = blobs[name], blobs[name].headers
            fields = {
                "Last-Modified": headers["Last-Modified"],
                "Etag": headers["ETag"].strip('"'),
                "Content-Length": len(blob.data),
                "BlobType": "BlockBlob",
                "AccessTier": headers.get("x-ms-access-tier", "Hot"),
            }
            properties = "".join(f"<{tag}>{value}</{tag}>" for tag, value in fields.items())
            is_shown = blob.is_folder and "metadata" in query.get("include", "")
            more = "<Metadata><hdi_isfolder>true</hdi_isfolder></Metadata>" * is_shown
            more += "<VersionId>1</VersionId>" * self.is_versioned
            body.append(f"<Blob>{_named(name)}{more}<Properties>{properties}</Properties></Blob>")
        body = f"<Blobs>{''.join(body)}</Blobs><NextMarker>{token or ''}</NextMarker>"
        return 200, XML, f"<EnumerationResults>{body}</EnumerationResults>".encode()


def _named(name):
    return f'<Name Encoded="true">{quote(name)}</Name>'
