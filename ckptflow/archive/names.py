"""The name of a run whose keys were made from another one. It tells what `runs.json` does."""

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.archive.layout import META, Home, run_prefix, short_hash
from ckptflow.archive.records import Kind, Record, Text
from ckptflow.stores.base import Store


class NameRecord(Record, frozen=True):
    name: Text
    formerly: tuple[Text, ...] = ()  # oldest first


NAMES = Kind("names", NameRecord)  # numbered, and only the newest counts


def _keys(store: Store, home: Home) -> tuple[str, list[str]]:
    folder = f"{run_prefix(home)}{META}/{NAMES.folder}/"
    return folder, sorted(key for key in store.list(folder) if key.endswith(".json"))


def ending_of(name: str) -> str:
    """With it, a listing shows whether a run still has this name."""
    return f"-{short_hash(name)}"


def read_name(store: Store, home: Home) -> NameRecord | None:
    _, keys = _keys(store, home)
    return decode_or_none(store.get(keys[-1]), NameRecord) if keys else None


def write_name(store: Store, home: Home, record: NameRecord) -> None:
    """Needs the lock of the list of runs."""
    folder, keys = _keys(store, home)
    numbers = (key.removeprefix(folder)[:8] for key in keys)
    number = max((int(each) for each in numbers if each.isdecimal()), default=0) + 1
    store.put(f"{folder}{number:08d}{ending_of(record.name)}.json", encode(record))
