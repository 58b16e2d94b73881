"""Great Expectations' Data Docs: an HTML site of the suite and of each validation."""

from pathlib import Path
from typing import Any

from ckptflow.errors import CkptflowError
from ckptflow.model.access import Access
from ckptflow.stores import permissions
from ckptflow.stores.mounts import require_mounted


def write_site(context: Any, folder: str, access: Access) -> None:
    """Of the validations that the context has stored."""
    site = {
        "class_name": "SiteBuilder",
        "site_index_builder": {"class_name": "DefaultSiteIndexBuilder"},
        "store_backend": {"class_name": "TupleFilesystemStoreBackend", "base_directory": folder},
    }
    require_mounted(Path(folder))
    try:
        # Only these pages tell of runs, and the folder may be one that holds more.
        pages = Path(folder, "validations")
        permissions.make_folders(pages, access)
        permissions.restrict(pages, access)
        context.add_data_docs_site("ckptflow", site)
        context.build_data_docs(site_names=["ckptflow"])
        for path in [Path(folder, "index.html"), *pages.rglob("*")]:
            permissions.restrict(path, access)
    except OSError as error:
        raise CkptflowError(f"The Data Docs cannot be written to {folder}: {error}") from None
