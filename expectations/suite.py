"""The default suite, and the expectations that a user adds to it."""

import importlib
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from great_expectations import ExpectationSuite
from great_expectations.expectations.expectation import Expectation
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

from ckptflow.archive.layout import short_hash
from ckptflow.errors import UsageError
from ckptflow.expectations import series
from ckptflow.settings import Thresholds

DEFAULT_SUITE = (
    series.ExpectStepsToNotFall,
    series.ExpectSavesToHaveNoGaps,
    series.ExpectTimesToNotGoBack,
    series.ExpectCadenceToHold,
    series.ExpectStepsToKeepTheirStride,
    series.ExpectSizesToHold,
    series.ExpectMetricsToBeFinite,
    series.ExpectValuesToNotBeBad,
    series.ExpectValuesToNotBeSuspect,
    series.ExpectLossToNotSpike,
)


def default_expectations(thresholds: Thresholds) -> list[Expectation]:
    given: dict[str, Any] = thresholds.given()
    return [
        kind(
            description=kind.__doc__,
            **{name: given[name] for name in kind.success_keys if name in given},
        )
        for kind in DEFAULT_SUITE
    ]


def user_expectations(names: Sequence[str]) -> list[Expectation]:
    """From suite files and modules. Modules go first: a suite may use the classes they define."""
    expectations = []
    for name in sorted(names, key=lambda name: name.endswith(".json")):
        try:
            expectations += (
                _from_json(name) if name.endswith(".json") else _from_module(name, names)
            )
        except Exception as error:  # a user's module can raise anything
            cause = " ".join(str(error).split())
            raise UsageError(
                f"The expectations in {name} cannot be loaded: {type(error).__name__}: {cause}"
            ) from None
    return [expectation.copy(update={"id": None}) for expectation in expectations]


def _from_json(path: str) -> list[Expectation]:
    # One by one, since ExpectationSuite logs and drops the types that it does not know.
    return [
        ExpectationConfiguration(**{"severity": "warning"} | entry).to_domain_obj()
        for entry in json.loads(Path(path).read_bytes())["expectations"]
    ]


def _from_module(name: str, all_names: Sequence[str]) -> list[Expectation]:
    module = _import_file(name) if name.endswith(".py") else importlib.import_module(name)
    found = getattr(module, "expectations", None) or getattr(module, "suite", None)
    if found is None and any(other.endswith(".json") for other in all_names):
        return []
    expectations = found.expectations if isinstance(found, ExpectationSuite) else found
    if expectations is None or not all(isinstance(each, Expectation) for each in expectations):
        raise TypeError("it must set `expectations` to a list of expectations, or to a suite")
    return [
        each if "severity" in each.__fields_set__ else each.copy(update={"severity": "warning"})
        for each in expectations
    ]


def _import_file(path: str) -> ModuleType:
    name = f"ckptflow_expectations_{short_hash(path, Path(path).read_bytes())}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
