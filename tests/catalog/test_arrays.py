import math
import subprocess
import sys
from types import SimpleNamespace

import pyarrow as pa
import pytest

from ckptflow.catalog import arrays
from ckptflow.catalog.arrays import array_of
from ckptflow.catalog.schemas import SCHEMAS, TIME

VALUES = {
    pa.string(): ["plain", "", "a\0b", "模型", "é"],
    pa.int64(): [0, -(2**63), 2**63 - 1],
    pa.uint64(): [0, 2**64 - 1],
    pa.float64(): [0.5, math.nan, -math.inf, -0.0, 3],
    pa.bool_(): [True, False, False],
    TIME: [0, -1, 1_750_000_000_000_001],
}


def without_pandas(values, type):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "sys", SimpleNamespace(modules={}))
        return array_of(values, type)


def test_every_column_type_is_covered():
    assert {column.type for schema in SCHEMAS.values() for column in schema} == set(VALUES)


@pytest.mark.parametrize("type", VALUES, ids=str)
def test_an_array_is_what_pyarrow_makes(type):
    some = VALUES[type]
    for values in ([], [None], some[:2], some, [None, *some] * 7):
        expected = pa.array(values, type)
        for made in (without_pandas(values, type), array_of(values, type)):
            made.validate(full=True)
            assert (made.type, made.null_count) == (type, expected.null_count)
            assert repr(made.to_pylist()) == repr(expected.to_pylist())


@pytest.mark.parametrize(
    ("value", "type", "error"),
    [
        (2**63, pa.int64(), OverflowError),
        (-1, pa.uint64(), OverflowError),
    ],
)
def test_a_value_that_does_not_fit_is_refused_as_by_pyarrow(value, type, error):
    for make in (without_pandas, pa.array):
        with pytest.raises(error):
            make([value], type)


def test_a_whole_number_may_come_as_a_real():
    assert without_pandas([5.0, None], pa.int64()).to_pylist() == [5, None]


def test_pandas_is_not_imported():
    script = """
import sys
from ckptflow.catalog.arrays import array_of
from ckptflow.catalog.schemas import SCHEMAS
for column in (column for schema in SCHEMAS.values() for column in schema):
    for values in ([], [None], [None, "a" if column.type == "string" else True]):
        array_of(values, column.type)
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
