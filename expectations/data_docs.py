"""Great Expectations' Data Docs: an HTML site of the suite and of each validation."""

from pathlib import Path
from typing import Any

import great_expectations as gx
import pandas as pd

from ckptflow.errors import CkptflowError
from ckptflow.model.access import Access
from ckptflow.stores import permissions
from ckptflow.stores.mounts import require_mounted


def validate_and_document(
    context: Any,
    batch_definition: Any,
    suite: gx.ExpectationSuite,
    frame: pd.DataFrame,
    result_format: dict[str, Any],
    folder: str,
    access: Access,
) -> Any:
    """Validate through a stored definition, which is what the site is built from."""
    definition = gx.ValidationDefinition(
        name="ckptflow", data=batch_definition, suite=context.suites.add(suite)
    )
    outcome = context.validation_definitions.add(definition).run(
        batch_parameters={"dataframe": frame},
        result_format=result_format,
        run_id=gx.RunIdentifier(run_name="ckptflow"),
    )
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
    return outcome
