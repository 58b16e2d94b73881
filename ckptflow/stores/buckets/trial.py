"""What `doctor` sends."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from ckptflow.stores.checksums import md5

TRIAL = b"ckptflow"


@dataclass
class TrialPart:
    index: int = 0
    start: int = 0
    size: int = len(TRIAL)
    chunk_size: int = len(TRIAL)
    crc32: int = zlib.crc32(TRIAL)
    md5: bytes = md5(TRIAL).digest()

    def chunks(self, *, paced: bool = True) -> Iterator[bytes]:
        yield TRIAL
