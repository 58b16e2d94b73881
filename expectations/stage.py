"""The validate stage with the suite. Great Expectations is imported only if some series changed."""

from collections.abc import Sequence

from ckptflow.installed import has_libraries
from ckptflow.model.access import Access
from ckptflow.pipeline import validate as stage
from ckptflow.pipeline.results import PassResult
from ckptflow.settings import Settings
from ckptflow.telemetry import switch_off_telemetry


def _suite(series: Sequence[stage.Series], settings: Settings, access: Access) -> stage.Judged:
    switch_off_telemetry()
    from ckptflow.expectations.runner import judge

    return judge(series, settings, access)


def validate(parsed: PassResult) -> PassResult:
    return stage.validate(parsed, _suite if has_libraries("suite") else None)
