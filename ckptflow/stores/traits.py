"""What a store can do, and what it was found to lack."""

from enum import Enum, auto


class Proof(Enum):
    """What shows, without reading it, that an object holds the bytes that were sent."""

    CRC32 = auto()  # the store verifies it, and reports it later
    MD5 = auto()  # the store verifies it, and the object's ETag stands for that
    ETAG = auto()  # likewise, but with a checksum that the cloud's SDK works out
    NONE = auto()


class Traits:
    """Those of a bucket that does all that is asked of it."""

    keeps_checksums = True
    copies = False  # whether its writers can take a part from another object
    has_digests = False  # whether `head` tells a CRC-32 or an MD5 that can be worked out here
    lists_from_any_key = False  # whether a listing heeds `after`
    lists_late = False  # a listing has missed a ticket that was just written

    def proof(self) -> Proof:
        return Proof.ETAG

    def stored_as(self, key: str) -> str:
        """Keys with the same result name one object."""
        return key

    def has_conditions(self) -> bool:
        return True

    def keeps_deleted(self) -> bool:
        """Whether what is deleted goes on taking up space, as in a versioned bucket."""
        return False

    def doubt(self) -> str | None:
        """Why nothing may be deleted on this store's word, with the remedy; as known so far."""
        return None

    def warnings(self) -> list[str]:
        return [doubt] if (doubt := self.doubt()) else []

    def exchange(self, known: str = "") -> str:
        """What its probes have found so far. Given another process's, it spares them."""
        return ""
