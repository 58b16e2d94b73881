"""`report`: the runs' histories as one HTML page."""

from dataclasses import dataclass
from pathlib import Path

from ckptflow.catalog.reader import Catalog
from ckptflow.report.page import write_report
from ckptflow.settings import Settings


@dataclass(frozen=True, slots=True)
class Report:
    path: Path  # absolute


def report(settings: Settings, out: Path, run: str | None = None) -> Report:
    catalog = Catalog(settings.catalog_location, settings=settings)
    return Report(write_report(catalog, out, run and run.rstrip("/")))
