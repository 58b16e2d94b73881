"""Runs one Great Expectations batch and turns its failed rows into findings."""

import logging
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import great_expectations as gx
import pandas as pd
from great_expectations.core import ExpectationValidationResult
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations.expectation import Expectation

from ckptflow.errors import CkptflowError, UsageError
from ckptflow.expectations.batch import METRIC_PREFIX, build_frame
from ckptflow.expectations.data_docs import write_site
from ckptflow.expectations.series import SeriesExpectation
from ckptflow.expectations.suite import default_expectations, user_expectations
from ckptflow.model.access import PRIVATE, Access
from ckptflow.model.findings import Finding, Severity, finding_on
from ckptflow.model.versions import Version
from ckptflow.pipeline.validate import Judged, Series
from ckptflow.settings import Settings

# Great Expectations keeps its current project in a global, and threads mix their results.
_ONE_AT_A_TIME = threading.Lock()
# What it logs is either chatter or in its results too.
logging.getLogger("great_expectations").propagate = False
logging.getLogger("great_expectations").addHandler(logging.NullHandler())
_RESULT_FORMAT = {"result_format": "COMPLETE", "return_unexpected_index_query": False}
_SEVERITIES: dict[str, Severity] = {"critical": "error", "warning": "warning", "info": "info"}


def judge(series: Sequence[Series], settings: Settings, access: Access = PRIVATE) -> Judged:
    errors: list[CkptflowError] = []
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        context = gx.get_context(mode="ephemeral")
        context.variables.progress_bars = ProgressBarsConfig(globally=False)
        expectations = default_expectations(settings.thresholds)
        try:
            own = user_expectations(settings.expectations)
        except UsageError as error:
            own, errors = [], [error]
        frame = build_frame(series, for_users=bool(own))
        expectations += own
        results = _validate(context, frame, expectations, settings.data_docs, access)
    rows = [row for _, versions in series for row in versions]
    findings: list[list[Finding]] = [[] for _ in series]
    series_ids = frame["series_id"].to_numpy()
    for expectation, result in zip(expectations, results, strict=True):
        if cause := _exception_of(result):
            errors.append(UsageError(f"{_title(expectation)} cannot be evaluated: {cause}"))
        elif not result.success:
            for index, finding in _findings(expectation, result, frame, rows):
                findings[series_ids[index]].append(finding)
    return findings, errors


def _validate(
    context: Any,
    frame: pd.DataFrame,
    expectations: list[Expectation],
    data_docs: str | None,
    access: Access,
) -> list[ExpectationValidationResult]:
    for number, expectation in enumerate(expectations):
        expectation.meta = {**(expectation.meta or {}), "ckptflow": number}
        # A metric that these series do not report is unknown, not a mistake in the suite.
        column = getattr(expectation, "column", "")
        if column.startswith(METRIC_PREFIX) and column not in frame:
            frame[column] = math.nan
    suite = gx.ExpectationSuite(name="checkpoints", expectations=expectations)
    asset = context.data_sources.add_pandas("ckptflow").add_dataframe_asset("checkpoints")
    definition = asset.add_batch_definition_whole_dataframe("changed series")
    if data_docs:
        # The site is built from a stored definition.
        stored = gx.ValidationDefinition(
            name="ckptflow", data=definition, suite=context.suites.add(suite)
        )
        outcome = context.validation_definitions.add(stored).run(
            batch_parameters={"dataframe": frame},
            result_format=_RESULT_FORMAT,
            run_id=gx.RunIdentifier(run_name="ckptflow"),
        )
        write_site(context, data_docs, access)
    else:
        batch = definition.get_batch({"dataframe": frame})
        outcome = batch.validate(suite, result_format=_RESULT_FORMAT)
    by_number = {result.expectation_config.meta["ckptflow"]: result for result in outcome.results}
    passed = ExpectationValidationResult(success=True)  # one that is given twice is run once
    return [by_number.get(number) or passed for number in range(len(expectations))]


def _exception_of(result: ExpectationValidationResult) -> str | None:
    info = result.exception_info or {}
    for entry in [info] if "raised_exception" in info else info.values():
        if entry["raised_exception"]:
            return " ".join(str(entry["exception_message"]).split())
    return None


def _title(expectation: Expectation) -> str:
    kwargs = expectation.configuration.kwargs
    arguments = ", ".join(f"{k}={v!r}" for k, v in kwargs.items() if k != "batch_id")
    return f"{expectation.expectation_type}({arguments})"


def _findings(
    expectation: Expectation,
    result: ExpectationValidationResult,
    frame: pd.DataFrame,
    rows: list[Version],
) -> Iterator[tuple[int, Finding]]:
    failed = result.result.get("unexpected_index_list")
    if isinstance(expectation, SeriesExpectation) and failed:
        series_ids = frame["series_id"]
        for index, message, lost in expectation.explain(frame[series_ids.isin(series_ids[failed])]):
            yield index, finding_on(rows[index], expectation.kind, message, "suite", lost)
        return
    severity = _SEVERITIES[str(getattr(expectation.severity, "value", expectation.severity))]
    title = expectation.description or _title(expectation)
    kind, column = expectation.expectation_type, getattr(expectation, "column", None)
    for index in failed or ():
        value = f": {column} is {frame.at[index, column]!s}" if column else ""
        finding = finding_on(rows[index], kind, f"{title} failed{value}", "suite")
        yield index, replace(finding, severity=severity)
    if not failed:  # it is about the batch as a whole, so each series gets it
        message = f"{title} failed: the observed value is {result.result.get('observed_value')}"
        for index in frame.drop_duplicates("series_id").index:
            finding = finding_on(rows[index], kind, message, "suite")
            yield index, replace(finding, severity=severity, name=None, version=None, step=None)
