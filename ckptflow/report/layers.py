"""How the norms of each run's layers changed, from the catalog. layers.sql does the work."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ckptflow.catalog.reader import Catalog
from ckptflow.catalog.rows import Row
from ckptflow.errors import DamagedObjectError
from ckptflow.log import log
from ckptflow.report.overview import by_run, sql_text

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

# The rows and columns of a picture: for each of many runs, and for each of a few.
_LEAST, _MOST = (16, 20), (48, 100)
_FEW_RUNS = 50


class Layers(NamedTuple):
    saves: list[Row]  # one for each column, oldest first
    rows: list[Row]  # each a layer or several neighbours, with its `cells`
    moved: Row | None  # the tensor whose norm changed most
    broke: Row | None  # the first of the saves with new NaN or infinite values


def read_layers(catalog: Catalog, runs: Sequence[str]) -> dict[str, Layers]:
    rows, columns = (
        min(max(most * _FEW_RUNS // max(len(runs), 1), least), most)
        for least, most in zip(_LEAST, _MOST, strict=True)
    )
    script = Path(__file__).with_name("layers.sql").read_text(encoding="utf-8")
    names = f"[{', '.join(map(sql_text, runs))}]::VARCHAR[]"

    def read(connection: "Connection") -> dict[str, Layers]:
        connection.execute(script.format(runs=names, rows=rows, columns=columns))
        saves, bands = (by_run(connection, f"FROM {view}") for view in ("_columns", "_bands"))
        moved, broke = (by_run(connection, f"FROM {view}") for view in ("_moved", "_broke"))
        return {
            run: Layers(
                saves[run], own, *(next(iter(e.get(run, ())), None) for e in (moved, broke))
            )
            for run, own in bands.items()
            if len(saves[run]) > 1
        }

    try:
        return catalog.read(["checkpoints", "tensors"], read)
    except DamagedObjectError as error:
        log.warning(f"The page shows no layers. {error}")
        return {}
