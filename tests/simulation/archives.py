"""An archive as its documented layout shows it, in a folder or on MinIO."""

import io
import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from blake3 import blake3

from tests.simulation.disks import read_folder

BUCKET = "simulation"
_RECORD = re.compile(r"(runs/.+/)_meta/(manifests|pins)/([^/.]+)\.json")
_DATA = re.compile(r"(runs/.+/)_data/[^/]+-([^/-]+)/(.+)")


class VersionKey(NamedTuple):
    run: str
    name: str
    id: str

    def __str__(self):
        return f"{self.run}/{self.name}@{self.id[:4]}"


@dataclass
class Contents:
    versions: dict = field(default_factory=dict)  # the files of each one that is all there
    unsound: dict = field(default_factory=dict)  # the paths that a manifest names in vain
    pinned: set = field(default_factory=set)


def _unpacked(file, prefix, objects):
    from ckptflow.transfer.packing import unpack  # not every release has it

    whole = bytearray(file["size"])
    for piece in file["pieces"]:
        if (packed := objects.get(f"{prefix}_data/_pieces/{piece['object']}")) is None:
            return None
        size = sum(length for _, length in piece["extents"])
        data = io.BytesIO(unpack(packed, int(piece["object"][-1]), size))
        for start, length in piece["extents"]:
            whole[start : start + length] = data.read(length)
    return bytes(whole)


def read_contents(objects):
    contents = Contents()
    data = {match.groups(): body for key, body in objects.items() if (match := _DATA.match(key))}
    records = {m.groups(): body for key, body in objects.items() if (m := _RECORD.fullmatch(key))}
    for (prefix, kind, version), body in sorted(records.items()):
        if kind != "manifests":
            continue
        manifest = json.loads(body)
        key = VersionKey(manifest["run"], manifest["name"], version)
        hashes = {file["path"]: file["blake3"] for file in manifest["files"]}
        files = {path: data.get((prefix, version, path)) for path in hashes}
        packed = (file for file in manifest["files"] if "pieces" in file)
        files |= {file["path"]: _unpacked(file, prefix, objects) for file in packed}
        if wrong := [p for p, b in files.items() if not b or [blake3(b).hexdigest()] != hashes[p]]:
            contents.unsound[key] = wrong
        else:
            contents.versions[key] = files
        if (prefix, "pins", version) in records:
            contents.pinned.add(key)
    return contents


class FolderArchive:
    def __init__(self, root):
        self._root, self.location = root, str(root)
        root.mkdir(parents=True, exist_ok=True)

    def read(self):
        files = read_folder(self._root / "runs").files
        return read_contents({f"runs/{path}": data for path, data in files.items()})

    def delete(self, key):
        existed = (self._root / key).exists()
        (self._root / key).unlink(missing_ok=True)
        return existed

    def take_locks_away(self):
        for path in (self._root / "locks").rglob("*"):
            if path.is_file():
                path.unlink()


class S3Archive:
    def __init__(self, client, prefix):
        self._client, self._prefix = client, f"{prefix}/"
        self.location = f"s3://{BUCKET}/{prefix}"
        self._bodies = {}  # by ETag

    def _list(self, below):
        pages = self._client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=BUCKET, Prefix=self._prefix + below):
            yield from ((each["Key"], each["ETag"]) for each in page.get("Contents", []))

    def read(self):
        objects = {}
        for key, etag in self._list("runs/"):
            within = key.removeprefix(self._prefix)
            if "/_data/" in within or _RECORD.fullmatch(within):
                if etag not in self._bodies:
                    reply = self._client.get_object(Bucket=BUCKET, Key=key)
                    self._bodies[etag] = reply["Body"].read()
                objects[within] = self._bodies[etag]
        return read_contents(objects)

    def delete(self, key):
        existed = bool(list(self._list(key)))
        self._client.delete_object(Bucket=BUCKET, Key=self._prefix + key)
        return existed

    def take_locks_away(self):
        """As if each lease had run out, and another process had taken and released it."""
        for key, _ in self._list("locks/"):
            self._client.put_object(Bucket=BUCKET, Key=key, Body=b"")
