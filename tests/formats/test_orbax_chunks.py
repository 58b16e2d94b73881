"""Orbax without OCDBT keeps each chunk in a file, and Zarr reads a missing one as zeros."""

import json

import pytest

from tests.formats.builders import write
from tests.support import LONG_AGO, backdate, ckptflow

ARRAY = {"shape": [5], "chunks": [2], "dtype": "<i4", "zarr_format": 2}


@pytest.mark.parametrize(("stores_all", "latest"), [(True, "1"), (False, "2")])
def test_a_missing_chunk_shows_if_orbax_stores_them_all(tmp_path, stores_all, latest):
    tree = {"tree_metadata": {"opt_state": {}}, "store_array_data_equal_to_fill_value": stores_all}
    for step, chunks in ((1, "012"), (2, "02")):
        files = {"_CHECKPOINT_METADATA": "{}", "state/_METADATA": json.dumps(tree)}
        files |= {"state/w/.zarray": json.dumps(ARRAY)}
        files |= {f"state/w/{chunk}": bytes([step]) * 8 for chunk in chunks}
        backdate(write(tmp_path / f"exp/{step}", files), LONG_AGO + 600 * step)

    assert ckptflow("latest", "exp", "--settle", "0s").path.name == latest
