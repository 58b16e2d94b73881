"""Brings what format versions 1 and 2 stored into today's shape, so no other code has to know."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ckptflow.archive.claims import CLAIMS, ClaimRecord, UploadRecord, is_live
from ckptflow.archive.codec import decode
from ckptflow.archive.ledger import OLD_CLAIMS_FOLDER, Ledger
from ckptflow.archive.records import EXPIRED
from ckptflow.catalog.views import START_COLUMNS
from ckptflow.errors import AccessDeniedError, DamagedObjectError
from ckptflow.log import log

if TYPE_CHECKING:
    import pyarrow as pa

# The columns that an old Parquet file may lack, by table, with their types. The last is the newest.
_ADDED = {
    "checkpoints": {
        "arrival": "BIGINT",
        "first_seen": "TIMESTAMPTZ",
        "outvoted": "BOOLEAN",
        "job": "BIGINT",
        **dict.fromkeys(("writer", "save_id", "health", "health_reason"), "VARCHAR"),
        "parameter_count": "BIGINT",
        "parameter_norm": "DOUBLE",
        "tensor_summary": "VARCHAR",
        "compressed": "BOOLEAN",
        "stored_bytes": "BIGINT",
        "inherited_bytes": "BIGINT",
        "slimmed_at": "TIMESTAMPTZ",
        "start_id": "VARCHAR",
    },
    "files": {"dropped": "BOOLEAN"},
    "metrics": {"mode": "VARCHAR"},
    "findings": {"acknowledged_at": "TIMESTAMPTZ"},
}
# What they hold then, if not null.
_IF_ABSENT = {"arrival": 0, "outvoted": False, "job": 0, "writer": "", "save_id": ""}
_IF_ABSENT |= {"compressed": False, "dropped": False}
# A history works these out by itself, so only queries need them.
_DERIVED = {
    "stored_bytes": "if(archive_uri IS NULL, NULL, size_bytes)",
    "inherited_bytes": "if(archive_uri IS NULL, NULL, 0)",
}


def table_with_all_columns(name: str, table: "pa.Table") -> "pa.Table":
    from ckptflow.catalog.arrays import array_of
    from ckptflow.catalog.schemas import SCHEMAS

    for column in _ADDED.get(name, {}).keys() - set(table.column_names):
        field, values = SCHEMAS[name].field(column), [_IF_ABSENT.get(column)] * len(table)
        table = table.append_column(field, array_of(values, field.type))
    return table


def may_be_missing(table: str) -> bool:
    """A run that an old release cataloged last has no such file."""
    return table == "starts"


def query_without_starts() -> str:
    columns = {"run": "VARCHAR"} | START_COLUMNS
    nulls = ", ".join(f'NULL::{kind} AS "{name}"' for name, kind in columns.items())
    return f"SELECT {nulls} WHERE false"


def query_with_all_columns(name: str, query: str, schemas: list[bytes]) -> str:
    """`schemas` are those of the files that the query reads, in Arrow's encoding."""
    columns = _ADDED.get(name, {})
    if not columns or all([*columns][-1].encode() in schema for schema in schemas):
        return query
    nulls = ", ".join(f"NULL::{kind} AS {column}" for column, kind in columns.items())
    query = f"FROM ({query} UNION ALL BY NAME SELECT {nulls} WHERE false)"
    values = {column: repr(value) for column, value in _IF_ABSENT.items()} | _DERIVED
    filled = [f"coalesce({n}, {value}) AS {n}" for n, value in values.items() if n in columns]
    return f"SELECT * REPLACE ({', '.join(filled)}) {query}" if filled else query


def move_old_claims(ledger: Ledger) -> None:
    """Turn what killed processes left in `intents/` into claims. It may be killed and repeated.

    It needs no lock: a copy that comes too late is like any claim whose request lands late.
    """
    store = ledger.store
    keys = store.list(f"{ledger.prefix}{OLD_CLAIMS_FOLDER}/")
    for key in keys:
        try:
            claims = _claims_in(ledger, key)
        except DamagedObjectError as error:
            log.warning(f"{error}. It is passed over.")
            continue
        for name, record in claims.items():
            ledger.write(CLAIMS, name, record)
    with suppress(AccessDeniedError):  # an archive that forbids deleting still takes saves
        store.delete(keys)
    ledger.list_again(CLAIMS)  # another process may have moved some


def _claims_in(ledger: Ledger, key: str) -> dict[str, ClaimRecord]:
    name, _, ending = key.rpartition("/")[2].rpartition(".")
    if (data := ledger.store.get(key)) is None:
        return {}
    if ending == "claim":
        record = decode(data, ClaimRecord, ledger.store.uri(key))
        # Its age is also told by that of its file, which a copy would set back.
        return {name: replace(record, given_up=not is_live(ledger.store, key, record))}
    # An intent is the keys of each version, and names no process. An expiry was final at once.
    # The last request of an upload may yet land, so its claim is live.
    keys, claims = decode(data, dict[str, list[str]], ledger.store.uri(key)), {}
    expiring = {v: each for v, each in keys.items() if ledger.has(EXPIRED, v)}
    if uploads := {v: UploadRecord(each) for v, each in keys.items() if v not in expiring}:
        claims[f"{name}-upload"] = ClaimRecord(None, None, time.time(), uploads)
    if expiring:
        claims[f"{name}-expiry"] = ClaimRecord(
            None, None, time.time(), deleting=expiring, is_decided=True, given_up=True
        )
    return claims
