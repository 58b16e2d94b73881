"""The validate stage. Great Expectations is imported only if some series changed."""

from dataclasses import replace

from ckptflow.errors import CkptflowError
from ckptflow.lifecycle.parse import Parsed
from ckptflow.model.access import narrowest
from ckptflow.model.versions import Version, by_series
from ckptflow.runs.fingerprints import rules_digest
from ckptflow.runs.privacy import access_of_run
from ckptflow.runs.state import Verdict
from ckptflow.runs.verdicts import unvalidated_series, with_verdicts
from ckptflow.telemetry import switch_off_telemetry


def validate(parsed: Parsed) -> Parsed:
    """The runs with the suite's findings. Those that share their settings are one batch."""
    batches: dict[str, list[tuple[int, str, str, list[Version]]]] = {}
    runs, errors = list(parsed.runs), list(parsed.errors)
    for index, each in enumerate(runs):
        if each.state and (changed := unvalidated_series(each.state)):
            batch = batches.setdefault(rules_digest(each.run.settings), [])
            for name, rows in by_series(each.state.history.versions).items():
                if name in changed:
                    rows = [row for row in rows if row.status != "writing"]
                    batch.append((index, name, changed[name], rows))
    verdicts: dict[int, dict[str, Verdict]] = {}
    for batch in batches.values():
        switch_off_telemetry()
        from ckptflow.expectations.runner import judge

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
            verdicts.setdefault(index, {})[name] = Verdict("" if failures else digest, found)
    for index, each in enumerate(runs):
        if each.state and index in verdicts:
            judged = {**each.state.verdicts, **verdicts[index]}
            runs[index] = replace(each, state=with_verdicts(each.state, judged))
    return Parsed(runs, tuple(errors))
