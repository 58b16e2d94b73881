"""What an S3 store was found to do with checksums and conditions. They differ a great deal."""

from ckptflow.errors import AccessDeniedError, StoreError
from ckptflow.stores.parallel import SharedCall
from ckptflow.stores.s3.checks import Checks, probe
from ckptflow.stores.s3.client import S3Client
from ckptflow.stores.s3.conditions import Conditions, try_conditions
from ckptflow.stores.traits import Proof, Traits

_PROOFS = {Checks.ANYWHERE: Proof.CRC32, Checks.IN_HEADER: Proof.CRC32, Checks.MD5: Proof.MD5}
_LACKS = {
    Checks.IGNORED: "does not verify checksums, so everything sent to it is read back.",
    Checks.REFUSED: "refuses checksums, so everything sent to it is read back.",
    Checks.IN_HEADER: "mishandles checksums that follow the data, so large files are read twice.",
}


class S3Traits(Traits):
    copies = has_digests = lists_from_any_key = True

    def __init__(self, client: S3Client, checks: Checks | None = None) -> None:
        self._client, self._checks = client, checks
        self._probe = SharedCall(lambda: self._checks or probe(client))
        self._conditions: Conditions | None = None
        self._try_conditions = SharedCall(lambda: self._conditions or try_conditions(client))
        self._may_write = True
        self.keeps_abandoned_uploads = False

    def checks(self) -> Checks:
        self._checks = self._checks or self._probe()
        return self._checks

    def conditions(self) -> Conditions:
        self._conditions = self._conditions or self._try_conditions()
        return self._conditions

    def proof(self) -> Proof:
        if self._checks is None and self._may_write:
            try:
                self.checks()
            except AccessDeniedError:
                self._may_write = False
        return _PROOFS.get(self._checks or Checks.IGNORED, Proof.NONE)

    def has_conditions(self) -> bool:
        return self.conditions() is not Conditions.LACKING

    def keeps_deleted(self) -> bool:
        try:
            reply = self._client.call("get_bucket_versioning", "read the versioning of", "")
        except StoreError:  # not every user may ask, but all are told the versions of objects
            return self._client.saw_versions
        return reply.get("Status") in ("Enabled", "Suspended")  # the versions from before stay

    def doubt(self) -> str | None:
        if not self.lists_late:
            return None
        return (
            f"The store of {self._client.uri()} has no conditional writes and lists new objects "
            "late, so passes cannot keep each other out and nothing will be deleted. Archive each "
            "run from one place at a time, or make the store's listings consistent."
        )

    def warnings(self) -> list[str]:
        lacks = [_LACKS[self._checks]] if self._checks in _LACKS else []
        if self.keeps_abandoned_uploads:
            lacks.append(
                "does not let unfinished uploads be listed or aborted, and may bill their parts. "
                "Allow s3:ListBucketMultipartUploads and s3:AbortMultipartUpload."
            )
        return super().warnings() + [f"The store of {self._client.uri()} {each}" for each in lacks]

    def exchange(self, known: str = "") -> str:
        checks, _, conditions = known.partition(" ")
        self._checks = self._checks or Checks.__members__.get(checks)
        self._conditions = self._conditions or Conditions.__members__.get(conditions)
        return " ".join(each.name if each else "" for each in (self._checks, self._conditions))
