"""Tells a finding on sick saves which tensors had moved most before them."""

from contextlib import suppress
from dataclasses import replace

from ckptflow.archive.ledger import Ledger
from ckptflow.catalog.tensor_files import figures_of
from ckptflow.errors import StoreError
from ckptflow.model.history import History
from ckptflow.model.tensors import Change, changes
from ckptflow.model.versions import Version, branch_to
from ckptflow.text import abridged

_SAVES_COMPARED = 5
_NAMED = 3
_NOTABLE = 0.1  # of the largest change


def with_what_moved(history: History, ledger: Ledger) -> History:
    if not any(row.diagnosis.finding for row in history.versions):
        return history

    def told(row: Version) -> Version:
        with suppress(StoreError):
            if row.diagnosis.finding and (moved := _what_moved(history, ledger, row)):
                finding = f"{row.diagnosis.finding}. {moved}"
                return row._replace(diagnosis=row.diagnosis._replace(finding=finding))
        return row

    return replace(history, versions=tuple(map(told, history.versions)))


def _what_moved(history: History, ledger: Ledger, sick: Version) -> str | None:
    """Up to the last save whose numbers are finite: a NaN spreads to every layer at once."""
    line = branch_to(sick, (row for row in history.versions if row.series == sick.series))
    line = [v for v in line if v.values and v.values.tensors and v.values.norm is not None]
    if len(line) < 2:
        return None
    first, last = line[-_SAVES_COMPARED - 1 :][0], line[-1]
    found = changes(figures_of(ledger, first, again=True), figures_of(ledger, last, again=True))
    found = [e for e in found if None not in e and e.figures.kind == "parameter" and e.of_norm]
    named = [each for each in found[:_NAMED] if each.size >= _NOTABLE * found[0].size]
    if not named:
        return None
    return (
        f"From {first.name} to {last.name}, the norm moved most in {', '.join(map(_said, named))}"
    )


def _said(change: Change) -> str:
    before, after = change
    assert before and after
    return f"{abridged(after.tensor, 100)} ({before.norm:.4g} to {after.norm:.4g})"
