"""`report`: the runs' histories as one HTML page."""

from pathlib import Path

from ckptflow.catalog.reader import Catalog
from ckptflow.report.page import write_report
from ckptflow.settings import Settings
from ckptflow.sources.uris import local_path
from ckptflow.stores.mounts import require_mounted


def report(settings: Settings, out: str, run: str | None = None) -> Path:
    """Returns the page's absolute path."""
    path = local_path(out, "--out", is_target=True)
    require_mounted(path)
    catalog = Catalog(settings.catalog_location, settings=settings)
    return write_report(catalog, path, run and run.rstrip("/"))
