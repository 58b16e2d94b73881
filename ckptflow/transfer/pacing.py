"""How hard one transfer may work, and how far it has come."""

import threading
import time

from ckptflow.errors import UsageError
from ckptflow.stores import stopping
from ckptflow.transfer.cores import default_jobs
from ckptflow.transfer.cutting import LARGEST
from ckptflow.transfer.objects import Progress, TransferOptions

# Small enough to stay in the processor's cache from the read, through two hashes, to the write.
# With smaller ones, the Python around each would limit an upload to less than 3 GB/s.
CHUNK_SIZE = 2 << 20
_SMALLEST_CHUNK = 8 << 10  # S3 refuses smaller frames
_LONGEST_YIELD = 5.0  # seconds for each chunk; a server hangs up on a connection that is silent


class Pace:
    """The threads and the bandwidth that all files of a transfer share."""

    def __init__(self, options: TransferOptions, is_packed: bool = False) -> None:
        self.jobs = default_jobs() if options.jobs is None else options.jobs
        # A piece is handled whole anyway, and cutting it into chunks would only copy it.
        self.chunk_size = largest = LARGEST if is_packed else CHUNK_SIZE
        self._rate, self._must_give_way = options.max_bandwidth, options.must_give_way
        if self.jobs < 1 or not (self._rate is None or self._rate > 0):
            raise UsageError("--jobs and --max-bandwidth must be greater than zero.")
        if self._rate:
            # A server hangs up on a connection that waits too long for its turn.
            self.jobs = int(min(self.jobs, max(1, self._rate / _SMALLEST_CHUNK)))
            self.chunk_size = int(min(largest, max(_SMALLEST_CHUNK, self._rate / self.jobs / 4)))
            self.chunk_size -= self.chunk_size % _SMALLEST_CHUNK  # a tap needs whole pages
        self.is_limited = bool(self._rate)
        self._mutex = threading.Lock()
        self._busy_until = 0.0

    def spend(self, size: int) -> None:
        """Wait until `size` more bytes fit the limit. Raises if the transfer was stopped."""
        if size and self._must_give_way:
            deadline = time.monotonic() + _LONGEST_YIELD
            while self._must_give_way() and time.monotonic() < deadline:
                stopping.pause(0.1)
        wait = 0.0
        if self._rate:
            with self._mutex:
                now = time.monotonic()
                self._busy_until = max(self._busy_until, now - 0.1) + size / self._rate
                wait = self._busy_until - now
        stopping.pause(wait)


class Meter:
    """Reports the bytes of one block once each, however often the block is tried."""

    __slots__ = ("_progress", "_reported")

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._reported = 0

    def reach(self, position: int) -> None:
        if position > self._reported:
            self._progress(position - self._reported)
            self._reported = position


def unreported(size: int) -> None:
    """The `Progress` of work that is not shown."""
