"""The runs of an archive, told from their manifests alone."""

from ckptflow.archive.codec import decode_or_none
from ckptflow.archive.layout import META, run_prefix
from ckptflow.archive.records import ManifestRecord
from ckptflow.log import log
from ckptflow.model.versions import Place
from ckptflow.stores.base import Store


def stored_runs(store: Store) -> dict[str, Place]:
    """Each run, with a folder that it was saved into."""
    records: dict[str, list[str]] = {}
    for key in store.list("runs/"):
        prefix, _, rest = key.partition(f"/{META}/")
        if rest.startswith(("manifests/", "expired/")) and "/_data/" not in prefix:
            records.setdefault(f"{prefix}/", []).append(key)
    runs = {}
    for prefix, keys in records.items():
        for key in keys:
            record = decode_or_none(store.get(key), ManifestRecord)
            if record and run_prefix(record.run) == prefix:
                runs[record.run] = Place(record.host, record.run_path)
                break
        else:
            log.warning(f"No manifest under {store.uri(prefix)} can be read")
    return runs
