"""Expectations that judge each series of checkpoints by its own history.

Importing this module registers them with Great Expectations.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import pandas as pd
from great_expectations.execution_engine.pandas_execution_engine import PandasExecutionEngine
from great_expectations.expectations.expectation import MulticolumnMapExpectation
from great_expectations.expectations.metrics.map_metric_provider import (  # type: ignore[attr-defined]
    MulticolumnMapMetricProvider,
    multicolumn_condition_partial,
)

from ckptflow.rules.judges import JUDGES, THRESHOLDS, Failure

_STEPS = ("series_id", "sound", "attempt", "step")
_HEALTH = ("series_id", "sickness", "stretch")


def _columns(*names: str) -> Any:
    return list(names)


def _failures(kind: str, frame: pd.DataFrame, values: Mapping[str, Any]) -> list[Failure]:
    judge, rows = JUDGES[kind], {name: frame[name].to_numpy() for name in frame}
    found = judge.failures(rows, *(values[name] for name in judge.thresholds))
    return [each._replace(row=frame.index[each.row]) for each in found]


def _metric(kind: str) -> str:
    """Register a metric that is true for the rows which this kind's judge does not fail."""

    def condition(cls: type, rows: pd.DataFrame, **values: Any) -> "pd.Series[bool]":
        failed = [each.row for each in _failures(kind, rows, values)]
        return pd.Series(~rows.index.isin(failed), index=rows.index)

    title = JUDGES[kind].failures.__name__
    name = f"multicolumn_values.free_of_{title}"
    members = {
        "condition_metric_name": name,
        "condition_value_keys": JUDGES[kind].thresholds,
        "_pandas": multicolumn_condition_partial(engine=PandasExecutionEngine)(condition),
    }
    type(title.title().replace("_", ""), (MulticolumnMapMetricProvider,), members)
    return name


class SeriesExpectation(MulticolumnMapExpectation):
    kind: ClassVar[str]  # of the findings that its failed rows become

    def explain(self, rows: pd.DataFrame) -> list[Failure]:
        """The failed rows among some whole series."""
        return _failures(self.kind, rows[list(self.column_list)], dict(self))


class ExpectStepsToNotFall(SeriesExpectation):
    """Steps never fall within a series."""

    kind = "step_reset"
    map_metric = _metric(kind)
    column_list: list[str] = _columns(*_STEPS, "given_up")


class ExpectTimesToNotGoBack(SeriesExpectation):
    """Each save is later than the one before it."""

    kind = "timestamp_backwards"
    map_metric = _metric(kind)
    column_list: list[str] = _columns(*_STEPS, "time")


class ExpectSavesToHaveNoGaps(SeriesExpectation):
    """No interval is much longer than the cadence on both sides of it."""

    kind = "timestamp_gap"
    success_keys = ("mostly", *JUDGES[kind].thresholds)
    map_metric = _metric(kind)
    column_list: list[str] = _columns(*_STEPS, "time")
    gap_minimum: float = THRESHOLDS["gap_minimum"]
    gap_factor: float = THRESHOLDS["gap_factor"]


class ExpectCadenceToHold(SeriesExpectation):
    """The time that a step takes does not change for good."""

    kind = "cadence_change"
    success_keys = ("mostly", *JUDGES[kind].thresholds)
    map_metric = _metric(kind)
    column_list: list[str] = _columns(*_STEPS, "time")
    cadence_factor: float = THRESHOLDS["cadence_factor"]
    gap_minimum: float = THRESHOLDS["gap_minimum"]
    gap_factor: float = THRESHOLDS["gap_factor"]


class ExpectStepsToKeepTheirStride(SeriesExpectation):
    """Where saves come at a regular stride, each of them is on it."""

    kind = "off_cadence"
    map_metric = _metric(kind)
    column_list: list[str] = _columns(*_STEPS)


class ExpectSizesToHold(SeriesExpectation):
    """Weights and optimizer keep their size from save to save."""

    kind = "size_change"
    success_keys = ("mostly", *JUDGES[kind].thresholds)
    map_metric = _metric(kind)
    column_list: list[str] = _columns("series_id", "tensor_bytes")
    size_change: float = THRESHOLDS["size_change"]


class ExpectMetricsToBeFinite(SeriesExpectation):
    """No metric is NaN or infinite."""

    kind = "nonfinite_metric"
    map_metric = _metric(kind)
    column_list: list[str] = _columns("series_id", "given_up", "nonfinite")


class ExpectValuesToNotBeBad(SeriesExpectation):
    """Parameters are finite and of their usual size, and the optimizer's state has no NaN."""

    kind = "bad_values"
    map_metric = _metric(kind)
    column_list: list[str] = _columns(*_HEALTH)


class ExpectValuesToNotBeSuspect(SeriesExpectation):
    """The tensors show no sign of an overflow, a lost write or a stale shard."""

    kind = "suspect_values"
    map_metric = _metric(kind)
    column_list: list[str] = _columns(*_HEALTH)


class ExpectLossToNotSpike(SeriesExpectation):
    """No loss is several times that of the good saves before it."""

    kind = "loss_spike"
    map_metric = _metric(kind)
    column_list: list[str] = _columns(*_HEALTH)
