"""Puts scores on record."""

from collections.abc import Iterable, Mapping

from ckptflow.archive.labels import add_scores
from ckptflow.model.checkpoints import Mode
from ckptflow.model.labels import Score
from ckptflow.model.versions import Version
from ckptflow.rules.scores import keys_of
from ckptflow.runs.loading import after_writing
from ckptflow.runs.privacy import keep_private
from ckptflow.runs.state import RunState


def with_new_scores(
    state: RunState,
    saves: Iterable[tuple[Version, Mapping[str, float]]],
    *,
    mode: Mode | None = None,
    is_logged: bool = False,
) -> RunState:
    """Any version stands for its save. Needs the run's lock. Writes only if something is new.

    What is read from a log in each pass does not replace a score that was given with `score`.
    """
    history, new = state.history, dict[str, list[Score]]()
    for row, values in saves:
        given = {each.metric for each in row.scores if is_logged and not each.is_logged}
        scores = [
            Score(metric, value, mode, is_logged)
            for metric, value in values.items()
            if metric not in given
        ]
        for key in keys_of(history.save_of(row).versions):
            new.setdefault(key, []).extend(scores)
    keep_private(state)
    add_scores(state.ledger, new)
    return state if state.ledger.digest == state.ledger_digest else after_writing(state)
