"""For each receiver, one note of all the runs that owe it nothing. It only saves requests."""

from contextlib import suppress

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.errors import StoreError
from ckptflow.stores.base import Store


def _key(receiver: str) -> str:
    return f"_passes/{receiver}/all.json"


def read_told(catalog: Store, receiver: str) -> dict[str, str]:
    """Stamps, by a hash of each run's name."""
    with suppress(StoreError):
        return decode_or_none(catalog.get(_key(receiver)), dict[str, str]) or {}
    return {}


def write_told(catalog: Store, receiver: str, stamps: dict[str, str]) -> None:
    if stamps:
        catalog.put(_key(receiver), encode(stamps))
    else:
        catalog.delete([_key(receiver)])
