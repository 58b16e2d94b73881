"""What each receiver has been told. It lies beside the catalog, which outlives a Prefect server.

A note for each run decides. A list of the runs that owe nothing only saves an idle pass requests.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.catalog.last_pass import access_of_notes, note_at, note_key
from ckptflow.errors import StoreError
from ckptflow.stores.base import Store

# Of findings: the webhook, and Prefect. Of saves: `on_archived`, and Prefect.
Receiver = Literal["posted", "announced", "hook", "event"]


@dataclass(frozen=True, slots=True)
class Told:
    # The open findings, by id, each with what the message of its end will need.
    findings: dict[str, dict[str, str | None]] = field(default_factory=dict)
    saves: frozenset[str] = frozenset()
    stored: str | None = None  # the archive's saves when none was owed, as in `LastPass`
    revision: int = 0


def read_note(catalog: Store, receiver: Receiver, run: str) -> Told | None:
    """One that cannot be read counts as none, so that only what is recent is told again."""
    return decode_or_none(note_at(catalog, note_key(run, receiver)), Told)


def write_note(catalog: Store, receiver: Receiver, run: str, note: Told) -> None:
    # The marks of saves are read by whoever archives into the run. Findings quote its rows.
    access = access_of_notes(catalog, run) if receiver in ("posted", "announced") else None
    catalog.put(note_key(run, receiver), encode(note), access)


def _key(receiver: Receiver) -> str:
    return f"_passes/{receiver}/all.json"


def read_stamps(catalog: Store, receiver: Receiver) -> dict[str, str]:
    """Of the runs that owe it nothing, by a hash of each one's name."""
    with suppress(StoreError):
        return decode_or_none(catalog.get(_key(receiver)), dict[str, str]) or {}
    return {}


def write_stamps(catalog: Store, receiver: Receiver, stamps: dict[str, str]) -> None:
    if stamps:
        catalog.put(_key(receiver), encode(stamps))
    else:
        catalog.delete([_key(receiver)])
