"""Which blocks a sample reads. Each has a fixed place on a ring, which samples go round in turn."""

import hashlib
from collections.abc import Sequence

from ckptflow.transfer.hashing import Span, spans
from ckptflow.transfer.objects import StoredObject

RING = 1 << 48

Blocks = list[tuple[StoredObject, Span]]


def sample(objects: Sequence[StoredObject], share: float, start: int) -> tuple[Blocks, int]:
    """The blocks to read, and where the next sample starts.

    It covers that share of the ring, so 1 / share samples reach every block however the archive
    grows meanwhile; and it goes on until it has that share of the bytes too.
    """
    blocks = [
        ((_place(stored.key, span.number) - start) % RING, stored, span)
        for stored in objects
        for span in spans(stored.content.size, stored.content.block_size)
    ]
    reach, wanted = int(share * RING) + 1, share * sum(stored.content.size for stored in objects)
    chosen: Blocks = []
    for distance, stored, span in sorted(blocks, key=lambda block: block[0]):
        if distance >= reach and wanted <= 0:
            break
        chosen.append((stored, span))
        reach, wanted = max(reach, distance + 1), wanted - span.size
    return chosen, (start + reach) % RING


def _place(key: str, number: int) -> int:
    name = f"{number} {key}".encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(name, digest_size=6).digest())
