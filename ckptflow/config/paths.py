"""The settings that say where ckptflow writes."""

from collections.abc import Mapping
from typing import Any

from ckptflow.sources.uris import Given, absolute, local_path


def with_targets(values: Mapping[str, Any], where: str, base: Given = "") -> dict[str, Any]:
    """With those among them made absolute. `where` goes before the key in a refusal."""
    found = dict(values)
    for key in ("archive", "catalog"):
        if values.get(key):
            found[key] = absolute(values[key], where + key, base, is_target=True)
    if docs := values.get("data_docs"):
        found["data_docs"] = str(local_path(docs, f"{where}data_docs", base, is_target=True))
    return found
