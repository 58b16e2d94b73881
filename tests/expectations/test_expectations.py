"""Thresholds, severities, users' own expectations and Data Docs."""

import json
import math

import pytest

from tests.support import ckptflow

SUITE = {
    "name": "mine",
    "expectations": [
        {
            "type": "expect_column_values_to_be_between",
            "kwargs": {"column": "metric.eval_loss", "max_value": 5},
            "severity": "critical",
        }
    ],
}
MODULE = """
import great_expectations.expectations as gxe
from great_expectations.execution_engine import PandasExecutionEngine
from great_expectations.expectations.expectation import ColumnMapExpectation
from great_expectations.expectations.metrics import ColumnMapMetricProvider
from great_expectations.expectations.metrics import column_condition_partial

class IsEven(ColumnMapMetricProvider):
    condition_metric_name = "column_values.is_even"

    @column_condition_partial(engine=PandasExecutionEngine)
    def _pandas(cls, column, **kwargs):
        return column % 2 == 0

class ExpectColumnValuesToBeEven(ColumnMapExpectation):
    map_metric = "column_values.is_even"

expectations = [
    ExpectColumnValuesToBeEven(column="step"),
    gxe.ExpectColumnMaxToBeBetween(column="size_bytes", max_value=1),
]
"""


def found(*arguments, status=0):
    findings = ckptflow("check", *arguments, "--json", status=status).json["findings"]
    return sorted((f["kind"], f["severity"], f["step"]) for f in findings)


def test_thresholds_and_severities_per_source(tmp_path, trainer):
    trainer.save(1, 2, 3, 4, after=60).save(5, after=300).save(6, 7, after=60)
    assert found(trainer.folder) == []
    (tmp_path / "ckptflow.toml").write_text(
        '[sources.a]\npath = "e*"\nthresholds = { gap_minimum = "2m" }\n'
        'severities = { timestamp_gap = "error" }'
    )

    assert found(trainer.folder, status=1) == [("timestamp_gap", "error", 5)]


def test_sizes_and_metrics(trainer):
    trainer.save(1, 2).save(3, loss=math.nan)
    trainer.size = 100_000
    trainer.save(4, 5)

    assert found(trainer.folder) == [
        ("nonfinite_metric", "warning", 3),
        ("size_change", "warning", 4),
    ]


def test_a_suite_file_and_a_module(tmp_path, trainer):
    trainer.save(2, 3).save(4, loss=9)
    (tmp_path / "suite.json").write_text(json.dumps(SUITE))
    (tmp_path / "mine.py").write_text(MODULE)
    (tmp_path / "ckptflow.toml").write_text('expectations = ["suite.json", "mine.py"]')

    assert found(trainer.folder, status=1) == [
        ("expect_column_max_to_be_between", "warning", None),
        ("expect_column_values_to_be_between", "error", 4),
        ("expect_column_values_to_be_even", "warning", 3),
        ("loss_spike", "warning", 4),
    ]


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ({"type": "expect_miracles", "kwargs": {}}, "expect_miracles"),
        ({"type": "expect_column_values_to_not_be_null", "kwargs": {"colum": "x"}}, "colum"),
        ({"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "stpe"}}, "stpe"),
    ],
)
def test_an_unusable_expectation_is_an_error_that_holds_nothing_back(
    tmp_path, folder_archive, trainer, entry, named
):
    (tmp_path / "suite.json").write_text(json.dumps({"expectations": [entry]}))
    (tmp_path / "ckptflow.toml").write_text('expectations = "suite.json"')
    trainer.save(10)

    for _ in range(2):
        assert named in folder_archive.run(trainer.folder, status=2)["errors"][0]
    assert folder_archive.stored_names() == ["checkpoint-10"]


def test_data_docs(tmp_path, trainer):
    assert found(trainer.save(20, 30, 10).folder, "--data-docs", "site") == [
        ("step_reset", "warning", 10)
    ]

    assert (tmp_path / "site/index.html").is_file()
    [page] = (tmp_path / "site/validations").rglob("*.html")
    assert "Steps never fall" in page.read_text()
