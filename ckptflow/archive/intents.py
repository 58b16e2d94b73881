"""What releases without claims write before they upload or expire. It names no process."""

import time

from ckptflow.archive.claims import CLAIMS, ClaimRecord, UploadRecord
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import EXPIRED, INTENTS


def intended_versions(ledger: Ledger) -> set[str]:
    intents = (ledger.read_or_warn(INTENTS, name) for name in ledger.names(INTENTS))
    return {version_id for keys in intents for version_id in keys or ()}


def adopt_intents(ledger: Ledger) -> None:
    """Turn them into claims, which those releases do not sweep. Needs the run's lock.

    An upload's writer may only be paused, so its claim is live. An expiry's is not.
    """
    for name in ledger.names(INTENTS):
        keys = ledger.read_or_warn(INTENTS, name) or {}
        expiring = {v: each for v, each in keys.items() if ledger.has(EXPIRED, v)}
        if uploads := {v: UploadRecord(each) for v, each in keys.items() if v not in expiring}:
            ledger.write(CLAIMS, f"{name}-upload", ClaimRecord(None, None, time.time(), uploads))
        if expiring:
            record = ClaimRecord(
                None, None, time.time(), deleting=expiring, is_decided=True, given_up=True
            )
            ledger.write(CLAIMS, f"{name}-expiry", record)
        ledger.remove(INTENTS, [name])
