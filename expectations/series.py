"""Expectations that judge each series of checkpoints by its own history.

Importing this module registers them with Great Expectations.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import pandas as pd
from great_expectations.execution_engine.pandas_execution_engine import PandasExecutionEngine
from great_expectations.expectations.expectation import MulticolumnMapExpectation
from great_expectations.expectations.metrics.map_metric_provider import (  # type: ignore[attr-defined]
    MulticolumnMapMetricProvider,
    multicolumn_condition_partial,
)

from ckptflow.expectations import judges

Judge = Callable[..., pd.DataFrame]

_STEPS = ("series_id", "sound", "attempt", "step")
_HEALTH = ("series_id", "sickness", "stretch")
_JUDGES: dict[str, Judge] = {}


def _columns(*names: str) -> Any:
    return list(names)


def _metric(judge: Judge, *parameters: str) -> str:
    """Register a metric that is true for the rows which `judge` does not fail."""

    def condition(cls: type, rows: pd.DataFrame, **values: Any) -> "pd.Series[bool]":
        failed = judge(rows, **{name: values[name] for name in parameters})
        return pd.Series(~rows.index.isin(failed.index), index=rows.index)

    name = f"multicolumn_values.free_of_{judge.__name__}"
    members = {
        "condition_metric_name": name,
        "condition_value_keys": parameters,
        "_pandas": multicolumn_condition_partial(engine=PandasExecutionEngine)(condition),
    }
    type(judge.__name__.title().replace("_", ""), (MulticolumnMapMetricProvider,), members)
    _JUDGES[name] = judge
    return name


class SeriesExpectation(MulticolumnMapExpectation):
    kind: ClassVar[str]  # of the findings that its failed rows become

    def explain(self, rows: pd.DataFrame) -> pd.DataFrame:
        """`message` and `lost_seconds` for the failed rows among some whole series."""
        values = {name: getattr(self, name) for name in self.success_keys if name != "mostly"}
        return _JUDGES[str(self.map_metric)](rows, **values)


class ExpectStepsToNotFall(SeriesExpectation):
    """Steps never fall within a series."""

    kind = "step_reset"
    map_metric = _metric(judges.step_resets)
    column_list: list[str] = _columns(*_STEPS, "given_up")


class ExpectTimesToNotGoBack(SeriesExpectation):
    """Each save is later than the one before it."""

    kind = "timestamp_backwards"
    map_metric = _metric(judges.times_going_back)
    column_list: list[str] = _columns(*_STEPS, "time")


class ExpectSavesToHaveNoGaps(SeriesExpectation):
    """No interval is much longer than the cadence on both sides of it."""

    kind = "timestamp_gap"
    success_keys = ("mostly", "gap_minimum", "gap_factor")
    map_metric = _metric(judges.pauses, *success_keys[1:])
    column_list: list[str] = _columns(*_STEPS, "time")
    gap_minimum: float = 600.0
    gap_factor: float = 1.1


class ExpectCadenceToHold(SeriesExpectation):
    """The time that a step takes does not change for good."""

    kind = "cadence_change"
    success_keys = ("mostly", "cadence_factor", "gap_minimum", "gap_factor")
    map_metric = _metric(judges.cadence_changes, *success_keys[1:])
    column_list: list[str] = _columns(*_STEPS, "time")
    cadence_factor: float = 1.5
    gap_minimum: float = 600.0
    gap_factor: float = 1.1


class ExpectStepsToKeepTheirStride(SeriesExpectation):
    """Where saves come at a regular stride, each of them is on it."""

    kind = "off_cadence"
    map_metric = _metric(judges.saves_off_stride)
    column_list: list[str] = _columns(*_STEPS)


class ExpectSizesToHold(SeriesExpectation):
    """Weights and optimizer keep their size from save to save."""

    kind = "size_change"
    success_keys = ("mostly", "size_change")
    map_metric = _metric(judges.size_changes, *success_keys[1:])
    column_list: list[str] = _columns("series_id", "tensor_bytes")
    size_change: float = 0.2


class ExpectMetricsToBeFinite(SeriesExpectation):
    """No metric is NaN or infinite."""

    kind = "nonfinite_metric"
    map_metric = _metric(judges.nonfinite_metrics)
    column_list: list[str] = _columns("series_id", "given_up", "nonfinite")


class ExpectValuesToNotBeBad(SeriesExpectation):
    """Parameters are finite and of their usual size, and the optimizer's state has no NaN."""

    kind = "bad_values"
    map_metric = _metric(judges.bad_values)
    column_list: list[str] = _columns(*_HEALTH)


class ExpectValuesToNotBeSuspect(SeriesExpectation):
    """The tensors show no sign of an overflow, a lost write or a stale shard."""

    kind = "suspect_values"
    map_metric = _metric(judges.suspect_values)
    column_list: list[str] = _columns(*_HEALTH)


class ExpectLossToNotSpike(SeriesExpectation):
    """No loss is several times that of the good saves before it."""

    kind = "loss_spike"
    map_metric = _metric(judges.loss_spikes)
    column_list: list[str] = _columns(*_HEALTH)
