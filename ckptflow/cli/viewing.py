"""Commands that read the catalog."""

from ckptflow.cli.options import COMMON, Common


def query(sql: str, /, *, common: Common = COMMON) -> int:
    """Run DuckDB SQL over the catalog."""
    from ckptflow import catalog
    from ckptflow.cli.terminal import print_json

    print_json(catalog.open(common.settings().catalog_location).sql(sql).to_pylist())
    return 0
