"""`ckptflow.catalog.open(location)` is the way into a catalog from Python."""

from ckptflow.catalog.reader import Catalog
from ckptflow.catalog.reader import open_catalog as open

__all__ = ["Catalog", "open"]
