"""The tables. Columns may be added, never renamed or removed."""

import pyarrow as pa

from ckptflow.archive.layout import CATALOG_FORMAT
from ckptflow.catalog.views import DERIVED, FORMAT_FIELD

TIME = pa.timestamp("us", tz="UTC")
_TEXT, _WHOLE, _REAL, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_FROM_SQL = {
    "VARCHAR": _TEXT,
    "BIGINT": _WHOLE,
    "DOUBLE": _REAL,
    "BOOLEAN": _FLAG,
    "TIMESTAMPTZ": TIME,
}


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema({"run": _TEXT} | columns, metadata={FORMAT_FIELD: str(CATALOG_FORMAT)})


SCHEMAS: dict[str, pa.Schema] = {
    "checkpoints": _schema(
        series=_TEXT,
        name=_TEXT,
        version=_TEXT,
        format=_TEXT,
        step=_WHOLE,
        step_kind=_TEXT,
        epoch=_REAL,
        rank=_WHOLE,
        attempt=_WHOLE,
        saved_at=TIME,
        time_source=_TEXT,
        status=_TEXT,
        resumable=_FLAG,
        is_latest=_FLAG,
        host=_TEXT,
        source_path=_TEXT,
        on_disk=_FLAG,
        file_count=_WHOLE,
        size_bytes=_WHOLE,
        world_size=_WHOLE,
        archive_uri=_TEXT,
        archived_at=TIME,
        expired_at=TIME,
        pinned=_FLAG,
        damaged=_FLAG,
        sequence=_WHOLE,
        family=_TEXT,
        revision=_WHOLE,
        run_path=_TEXT,
        best=_TEXT,
        final_step=_WHOLE,
        nonfinite=_TEXT,
        is_folder=_FLAG,
        staging=_FLAG,
        listed=_FLAG,
        written_last=_TEXT,
        arrival=_WHOLE,
        first_seen=TIME,
        outvoted=_FLAG,
        job=_WHOLE,
        writer=_TEXT,
        save_id=_TEXT,
        health=_TEXT,
        health_reason=_TEXT,
        parameter_count=_WHOLE,
        parameter_norm=_REAL,
        tensor_summary=_TEXT,
        compressed=_FLAG,
        stored_bytes=_WHOLE,
        inherited_bytes=_WHOLE,
        slimmed_at=TIME,
        lacked=_TEXT,
        start_id=_TEXT,
        checkable=_FLAG,
        from_parent=_FLAG,
    ),
    "files": _schema(
        name=_TEXT,
        version=_TEXT,
        path=_TEXT,
        role=_TEXT,
        size_bytes=_WHOLE,
        digest=_TEXT,
        mtime_ns=_WHOLE,
        ctime_ns=_WHOLE,
        inode=pa.uint64(),
        dropped=_FLAG,
    ),
    "findings": _schema(
        series=_TEXT,
        name=_TEXT,
        version=_TEXT,
        step=_WHOLE,
        kind=_TEXT,
        severity=_TEXT,
        message=_TEXT,
        lost_seconds=_REAL,
        occurred_at=TIME,
        first_seen=TIME,
        resolved_at=TIME,
        origin=_TEXT,
        acknowledged_at=TIME,
    ),
    "metrics": _schema(
        name=_TEXT,
        version=_TEXT,
        step=_WHOLE,
        metric=_TEXT,
        value=_REAL,
        mode=_TEXT,
        is_score=_FLAG,
    ),
    "events": _schema(
        name=_TEXT,
        version=_TEXT,
        occurred_at=TIME,
        action=_TEXT,
        flow_run_id=_TEXT,
        host=_TEXT,
        id=_TEXT,
    ),
    **{
        table: _schema(**{name: _FROM_SQL[kind] for name, kind in columns.items()})
        for table, columns in DERIVED.items()
    },
}
