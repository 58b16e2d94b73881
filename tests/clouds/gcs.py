"""A stand-in for Cloud Storage's JSON API, as Google documents it.

Preconditions and checksums are enforced. A composition takes 32 sources of one class at most, and
deletes them for good if it is asked to. All else that is deleted or replaced is soft-deleted.
"""

import base64
import json
import time
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import unquote

import google_crc32c

from tests.clouds.stand_in import Refusal, StandIn, ranged

JSON = {"Content-Type": "application/json"}


def _refusal(status, message):
    body = {"error": {"code": status, "message": message}}
    return Refusal(status, JSON, json.dumps(body).encode())


def _json(value):
    return 200, JSON, json.dumps(value).encode()


@dataclass
class _Bucket:
    name: str
    settings: dict
    objects: dict = field(default_factory=dict)  # the resource and the bytes, by name
    soft_deleted: list = field(default_factory=list)
    written_at: dict = field(default_factory=dict)


class Gcs(StandIn):
    write_gap = 0  # seconds; the real one may refuse a second write to a name within one

    def __init__(self):
        super().__init__()
        self.buckets, self._sessions, self._generation = {}, {}, 0

    def answer(self, request):
        if self.token and request.headers["authorization"] != f"Bearer {self.token}":
            raise _refusal(401, "Invalid Credentials")
        kind, _, path = request.path.partition("/storage/v1/b")
        if not path:
            settings = json.loads(request.body)
            self.buckets[settings["name"]] = _Bucket(settings["name"], settings)
            return _json(settings)
        name, *rest = map(unquote, path.split("/")[1:])
        if not (bucket := self.buckets.get(name)):
            raise _refusal(404, "The specified bucket does not exist.")
        match kind, request.method, rest:
            case "", "GET", []:
                return _json(bucket.settings)
            case "", "GET", ["o"]:
                return self._list(bucket, request.query)
            case "", "GET", ["o", key]:
                return _json(self._find(bucket, key, request.query)[0])
            case "/download", "GET", ["o", key]:
                return self._download(bucket, key, request)
            case "", "DELETE", ["o", key]:
                self._find(bucket, key, request.query)
                bucket.soft_deleted.append(bucket.objects.pop(key)[0])
                return 204, {}, b""
            case "", "POST", ["o", key, "compose"]:
                return self._compose(bucket, key, request)
            case "/upload", _, ["o"]:
                return self._upload(bucket, request)
        raise _refusal(400, "The stand-in does not know this request.")

    def _find(self, bucket, key, query):
        if key not in bucket.objects:
            raise _refusal(404, f"No such object: {bucket.name}/{key}")
        self._require(bucket, key, query)
        return bucket.objects[key]

    def _require(self, bucket, key, query):
        live = bucket.objects[key][0]["generation"] if key in bucket.objects else "0"
        if query.get("ifGenerationMatch", live) != live:
            raise _refusal(412, "At least one of the pre-conditions you specified did not hold.")

    def _list(self, bucket, query):
        start = max(
            query.get("startOffset", ""), bytes.fromhex(query.get("pageToken", "")).decode()
        )
        names, folders, token = self.page(
            bucket.objects, query.get("prefix", ""), query.get("delimiter"), start
        )
        items = [bucket.objects[name][0] for name in names]
        page = {"items": items, "prefixes": folders, "nextPageToken": token}
        return _json({name: value for name, value in page.items() if value})

    def _download(self, bucket, key, request):
        resource, data = self._find(bucket, key, request.query)
        status, headers, data = ranged(data, request.headers["range"], _refusal(416, "Bad range"))
        headers["X-Goog-Generation"] = resource["generation"]
        headers["X-Goog-Hash"] = f"crc32c={resource['crc32c']}"
        if encoding := resource.get("contentEncoding"):
            assert encoding in request.headers["accept-encoding"], "it would be unpacked"
            headers["Content-Encoding"] = headers["X-Goog-Stored-Content-Encoding"] = encoding
        return status, headers, data

    def _upload(self, bucket, request):
        if request.query["uploadType"] == "multipart":
            boundary = request.headers["content-type"].partition("boundary=")[2].strip('"')
            _, head, content, _ = (b"\r\n" + request.body).split(f"\r\n--{boundary}".encode())
            fields, data = (each.partition(b"\r\n\r\n")[2] for each in (head, content))
            return self._store(bucket, json.loads(fields), data, request.query)
        if request.method == "POST":
            fields = json.loads(request.body)
            self._require(bucket, fields["name"], request.query)
            self._sessions[session := uuid.uuid4().hex] = (fields, request.query, bytearray())
            url = f"http://{request.headers['host']}{request.path}?uploadType=resumable"
            return 200, {"Location": f"{url}&upload_id={session}"}, b""
        fields, query, data = self._sessions[request.query["upload_id"]]
        data += request.body
        if not request.headers["content-range"].endswith(f"/{len(data)}"):
            return 308, {"Range": f"bytes=0-{len(data) - 1}"}, b""
        del self._sessions[request.query["upload_id"]]
        return self._store(bucket, fields, bytes(data), query)

    def _compose(self, bucket, key, request):
        asked = json.loads(request.body)
        sources = [self._find(bucket, each["name"], {}) for each in asked["sourceObjects"]]
        classes = {resource["storageClass"] for resource, _ in sources}
        if len(sources) > 32 or len(classes) != 1:
            raise _refusal(400, "Too many components, or of several storage classes.")
        fields = asked["destination"] | {"name": key, "storageClass": classes.pop()}
        reply = self._store(bucket, fields, b"".join(data for _, data in sources), request.query)
        for resource, _ in sources if asked.get("deleteSourceObjects") else ():
            del bucket.objects[resource["name"]]
        return reply

    def _store(self, bucket, fields, data, query):
        key, crc32c = (
            fields["name"],
            base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode(),
        )
        if {"\r", "\n"} & {*key} or len(key.encode()) > 1024:
            raise _refusal(400, "The specified object name is not valid.")
        self._require(bucket, key, query)
        if fields.get("crc32c", crc32c) != crc32c:
            raise _refusal(400, "Provided CRC32C doesn't match calculated CRC32C.")
        if time.monotonic() < bucket.written_at.get(key, -self.write_gap) + self.write_gap:
            raise _refusal(
                429, "The object exceeded the rate limit for object mutation operations."
            )
        self._generation += 1
        bucket.written_at[key] = time.monotonic()
        if key in bucket.objects:
            bucket.soft_deleted.append(bucket.objects[key][0])
        resource = {
            "storageClass": bucket.settings.get("storageClass", "STANDARD"),
            **fields,
            "size": str(len(data)),
            "crc32c": crc32c,
            "generation": str(self._generation),
            "timeCreated": datetime.now(UTC).isoformat(timespec="milliseconds")[:-6] + "Z",
        }
        bucket.objects[key] = (resource, data)
        return _json(resource)
