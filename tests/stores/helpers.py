import os
import random
from functools import lru_cache, partial
from pathlib import Path

import boto3

from ckptflow.model.checkpoints import FileEntry
from ckptflow.sources.locations import LOCAL
from ckptflow.transfer.confirm import confirm
from ckptflow.transfer.download import download
from ckptflow.transfer.objects import Download, TransferOptions, Upload
from ckptflow.transfer.pacing import unreported
from ckptflow.transfer.upload import upload
from ckptflow.workdir.incoming import IncomingFile

BLOCK = 5 << 20  # the smallest part that S3 takes
SMALL, STREAMED, LARGE = 1000, (2 << 20) + 7, 2 * BLOCK + 123
_SESSION = boto3.Session()


@lru_cache(8)
def content(size, seed=0):
    return random.Random(seed).randbytes(size)


class LocalUpload(Upload):
    @property
    def path(self):
        return Path(self.location)


def source(name, data, **fields):
    """Write a file in the test's own folder, and describe its upload to data/<name>."""
    path = Path("src", name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    now = path.stat()
    seen = FileEntry(name, "weights", now.st_size, now.st_mtime_ns, (now.st_ctime_ns, now.st_ino))
    return LocalUpload(LOCAL, str(path), seen, **{"key": f"data/{name}", **fields})


def send(store, *uploads, progress=unreported, **options):
    ((_, outcome),) = upload(store, [uploads], TransferOptions(**options), progress)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def fetch(store, *objects, progress=unreported, **options):
    """Download to out/<key>, and return the contents."""
    batch = [
        Download(stored, IncomingFile(Path("out", stored.key).absolute())) for stored in objects
    ]
    ((_, error),) = download(store, [batch], TransferOptions(**options), progress)
    if error:
        raise error
    return [item.target.path.read_bytes() for item in batch]


def faults(store, objects, level):
    found = confirm(store, objects, TransferOptions(), unreported, level=level)
    return {stored.key: getattr(error, "kind", type(error)) for stored, error in found}


def address(store, key):
    bucket, _, name = store.uri(key).removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": name}


def plain_client():
    keys = {
        name.lower(): os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    }
    return _SESSION.client("s3", **keys)


def unfinished(store):
    """How many interrupted writes lie in the store."""
    if store.uri().startswith("s3://"):
        uploads = partial(plain_client().list_multipart_uploads, Bucket=store.uri().split("/")[2])
        # Without a key, MinIO names the uploads of every bucket.
        keys = {found["Key"] for found in uploads().get("Uploads", ())}
        return sum(len(uploads(Prefix=key).get("Uploads", ())) for key in keys)
    return len(list(Path(store.uri()).rglob("*.tmp")))


def after(size, action):
    """A progress callback that acts once, when more than `size` bytes are done."""
    done = [0]

    def progress(count):
        before, done[0] = done[0], done[0] + count
        if before <= size < done[0]:
            action()

    return progress


class Killed(BaseException):
    pass


def interrupt(store, item, at=2 * BLOCK):
    """Leave an upload as a process would that was killed after `at` bytes."""

    def kill():
        raise Killed

    try:
        send(store, item, progress=after(at, kill), jobs=1)
    except Killed:
        return
    raise AssertionError("the upload was not interrupted")
