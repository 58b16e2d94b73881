"""The validate stage: each series that changed is judged, with or without Great Expectations."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ckptflow.errors import CkptflowError
from ckptflow.model.access import Access, narrowest
from ckptflow.model.checkpoints import UNKNOWN_FILES
from ckptflow.model.findings import Finding
from ckptflow.model.versions import Version, by_series
from ckptflow.pipeline.results import PassResult
from ckptflow.runs.privacy import access_of_run
from ckptflow.runs.state import Verdict
from ckptflow.runs.verdicts import rules_digest, unvalidated_series, with_verdicts
from ckptflow.settings import Settings

# A run's name and the rows of one of its series, in order.
Series = tuple[str, list[Version]]
# The findings of each series, and the errors of expectations that could not be evaluated.
Judged = tuple[list[list[Finding]], list[CkptflowError]]
Suite = Callable[[Sequence[Series], Settings, Access], Judged]  # with who may read its Data Docs
# This stage with a suite, which lives above the core: that knows no Great Expectations.
Validate = Callable[[PassResult], PassResult]


def _by_the_judges_alone(series: Sequence[Series], settings: Settings, _: Access) -> Judged:
    from ckptflow.rules.judges import findings_of

    return findings_of([rows for _, rows in series], settings.thresholds), []


def validate(parsed: PassResult, suite: Suite | None = None) -> PassResult:
    """The runs with their findings. Those that share their settings are one batch.

    Without a `suite`, only the user's own expectations are left for a later pass.
    """
    batches: dict[str, list[tuple[int, str, str, list[Version]]]] = {}
    runs, errors = list(parsed.runs), list(parsed.own_errors)
    for index, each in enumerate(runs):
        if each.state and (changed := unvalidated_series(each.state)):
            batch = batches.setdefault(rules_digest(each.run.settings), [])
            for name, rows in by_series(each.state.history.versions).items():
                if name in changed:
                    rows = [row for row in rows if row.status != "writing"]
                    # States of unknown files have no steps, and their times tell nothing.
                    rows = rows[-1:] if name == UNKNOWN_FILES else rows
                    batch.append((index, name, changed[name], rows))
    verdicts: dict[int, dict[str, Verdict]] = {}
    judge = suite or _by_the_judges_alone
    for batch in batches.values():
        series = [(runs[index].run.name, rows) for index, *_, rows in batch]
        settings, states = runs[batch[0][0]].run.settings, {i: runs[i].state for i, *_ in batch}
        shown = filter(None, states.values()) if settings.data_docs else ()
        try:
            findings, failures = judge(series, settings, narrowest(map(access_of_run, shown)))
        except CkptflowError as error:
            findings, failures = [[] for _ in batch], [error]
        errors += failures
        for (index, name, digest, _), found in zip(batch, findings, strict=True):
            # With a part of the suite not run, the series is judged again by the next pass.
            verdict = Verdict("" if failures else digest, found, by_suite=bool(suite))
            verdicts.setdefault(index, {})[name] = verdict
    for index, each in enumerate(runs):
        if each.state and index in verdicts:
            judged = {**each.state.verdicts, **verdicts[index]}
            runs[index] = replace(each, state=with_verdicts(each.state, judged))
    return PassResult(runs, tuple(errors))
