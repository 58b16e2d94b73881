"""Finding out whether a store honours conditions on writes, and in which spelling."""

from enum import Enum, auto
from functools import partial

from ckptflow.errors import DamagedObjectError
from ckptflow.stores.buckets.base import ABSENT
from ckptflow.stores.buckets.errors import RefusedError
from ckptflow.stores.checksums import md5, md5_header
from ckptflow.stores.keys import scratch_key
from ckptflow.stores.s3.client import S3Client
from ckptflow.stores.s3.scratch import Scratch

_PROBE = b"ckptflow"


class Conditions(Enum):
    HONOURED = auto()
    UNQUOTED = auto()  # Ceph 16 finds that no ETag in quotes matches
    LACKING = auto()

    def unchanged(self, etag: str) -> dict[str, str]:
        """The headers of a write that must find this ETag."""
        if etag == ABSENT:
            return {"If-None-Match": "*"}
        return {"If-Match": etag if self is Conditions.UNQUOTED else f'"{etag}"'}


def try_conditions(client: S3Client) -> Conditions:
    """Every process must come to the same answer, so a fault that may pass is raised."""
    key, checksum = scratch_key(), md5_header(md5(_PROBE).digest())
    client.retries(client.route)
    with Scratch(client) as scratch:

        def status(headers: dict[str, str]) -> int:
            """The bytes are always the same, but under SSE-KMS the ETag is not."""
            try:
                client.retries(partial(scratch.put, key, checksum | headers, _PROBE))
            except RefusedError as error:
                return error.status
            except DamagedObjectError:
                return 404
            return 200

        def takes_right(form: Conditions, etag: str) -> bool:
            if status(form.unchanged(etag)) == 200:
                return True
            # It may have been taken, and repeated since the reply was lost.
            return client.retries(partial(client.request, "HEAD", key, {})).etag != etag

        etag = client.retries(partial(scratch.put, key, checksum, _PROBE)).etag
        if status(Conditions.HONOURED.unchanged(ABSENT)) == 412:
            for form in (Conditions.HONOURED, Conditions.UNQUOTED):
                if status(form.unchanged("0" * 32)) == 412 and takes_right(form, etag):
                    return form
        return Conditions.LACKING
