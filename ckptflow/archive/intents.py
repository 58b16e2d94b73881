"""Data without a manifest is deleted only if a pass declared that it was about to leave some.

So the remains of an interrupted upload or expiry are cleared away, while data whose manifest was
lost by accident, perhaps the only copy, is never touched.
"""

from collections.abc import Mapping

from ckptflow.archive.layout import run_prefix, short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import EXPIRED, INTENTS, MANIFESTS

Keys = Mapping[str, list[str]]  # by version


def declare(ledger: Ledger, keys: Keys) -> str | None:
    if not keys:
        return None
    name = short_hash(*sorted(keys))
    ledger.write(INTENTS, name, dict(keys))
    return name


def read_intents(ledger: Ledger) -> dict[str, list[str]]:
    data = f"{run_prefix(ledger.run)}_data/"
    declared: dict[str, list[str]] = {}
    for name in ledger.names(INTENTS):
        for version_id, keys in (ledger.read_or_warn(INTENTS, name) or {}).items():
            declared.setdefault(version_id, []).extend(
                key
                for key in keys
                if key.startswith(data) and key[len(data) :].split("/")[0].endswith(version_id)
                if ".." not in key.split("/")
            )
    return declared


def sweep(ledger: Ledger, declared: Keys, resuming: Keys, current: str | None = None) -> None:
    """Clear what earlier passes left, but for what is being uploaded again. Needs the lock."""
    wanted = {key for keys in resuming.values() for key in keys}
    stored = [version_id for version_id in declared if ledger.has(MANIFESTS, version_id)]
    left = {key for version_id in declared.keys() - stored for key in declared[version_id]}
    known = [key for keys in declared.values() for key in keys]
    ledger.store.abort_uploads(f"{run_prefix(ledger.run)}_data/", keep=wanted, known=known)
    if left - wanted:
        ledger.store.delete(sorted(left - wanted))
    ledger.remove(EXPIRED, stored)  # an expiry that stopped before it took the manifest
    ledger.remove(INTENTS, [name for name in ledger.names(INTENTS) if name != current])
