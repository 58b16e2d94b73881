"""The validate stage. Great Expectations is imported only if some series changed."""

from ckptflow.errors import CkptflowError
from ckptflow.lifecycle.fingerprints import rules_digest
from ckptflow.lifecycle.parse import Pass
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.model.history import Version, by_series
from ckptflow.telemetry import switch_off_telemetry


def validate(work: Pass) -> None:
    """One batch over the changed series of all the runs that share their settings."""
    batches: dict[str, list[tuple[RunWork, str, str, list[Version]]]] = {}
    for run in work.changed:
        changed = run.unvalidated_series()
        for name, rows in by_series(run.history.versions).items() if changed else ():
            if name in changed:
                rows = [row for row in rows if row.status != "writing"]
                batch = batches.setdefault(rules_digest(run.settings), [])
                batch.append((run, name, changed[name], rows))
    for batch in batches.values():
        switch_off_telemetry()
        from ckptflow.expectations.runner import judge

        try:
            findings, errors = judge(
                [(run.name, rows) for run, *_, rows in batch], batch[0][0].settings
            )
        except CkptflowError as error:
            findings, errors = [[] for _ in batch], [error]
        work.own_errors += errors
        for (run, name, digest, _), found in zip(batch, findings, strict=True):
            # With a part of the suite not run, the series is judged again by the next pass.
            run.verdicts[name] = ("" if errors else digest, found)
        for run in dict.fromkeys(run for run, *_ in batch):
            run.apply_verdicts()
