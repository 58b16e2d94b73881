"""Which archived saves lose their optimizer state. Pure, like `retention`."""

import re
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from ckptflow.formats.rules import weights_only
from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.model.history import History
from ckptflow.model.versions import Version
from ckptflow.rules.retention import Decision
from ckptflow.settings import Policy, Slim

_TRAINING_STATE = ("optimizer", "scheduler", "rng")
_MORE_THAN_STATE = re.compile(
    r"(?:model|weights|net).*[-_](?:and|with)[-_]|[-_]and[-_](?:model|weights)"
)


def policy_for(slim: Slim, expire: Policy | None) -> Policy:
    """A save may be slimmed where these rules would let it expire."""
    return Policy(keep_last=0, min_keep=max(slim.keep_full, (expire or Policy()).min_keep))


def droppable(save: Checkpoint, holds_no_weights: Callable[[FileEntry], bool]) -> list[FileEntry]:
    """What only a resume needs; nothing unless the optimizer's state is among it."""
    needed = {file.path for file in weights_only(save)}
    named = [f for f in save.files if f.path not in needed and f.role in _TRAINING_STATE]
    named = [f for f in named if not _MORE_THAN_STATE.search(f.path.rpartition("/")[2])]
    if not (optimizers := [f for f in named if f.role == "optimizer" and holds_no_weights(f)]):
        return []
    return optimizers + [f for f in named if f.role != "optimizer" and holds_no_weights(f)]


def strictly_resumable(history: History) -> History:
    """A trainer may write its optimizer only now and then. The saves between replace none."""
    rows = [row for row in history.versions if row.stored]
    if not (lacking := list(filter(_shows_no_optimizer, rows))):
        return history
    series = {row.series for row in rows if _has_optimizer(row)}
    between = {row.id for row in lacking if row.series in series}
    return replace(history, versions=_as_weights_only(history.versions, between))


def with_rest_of_slimmed_saves(history: History) -> History:
    """An EMA file, or a version that lacks the optimizer, must not stand in for a slimmed one."""
    slimmed = {row.standing.save for row in history.versions if row.slimming}
    rest = {v.id for v in history.versions if v.standing.save in slimmed and _shows_no_optimizer(v)}
    return replace(history, versions=_as_weights_only(history.versions, rest)) if rest else history


def _has_optimizer(row: Version) -> bool:
    return any(file.role == "optimizer" for file in row.checkpoint.files)


def _shows_no_optimizer(row: Version) -> bool:
    return row.checkpoint.resumable is None and not _has_optimizer(row)


def _as_weights_only(versions: Sequence[Version], ids: Container[str]) -> tuple[Version, ...]:
    return tuple(
        row._replace(checkpoint=row.checkpoint._replace(resumable=False)) if row.id in ids else row
        for row in versions
    )


def to_slim(
    by_policy: Sequence[Decision], can_lose_files: Callable[[Version], object]
) -> list[Decision]:
    """From the decisions of `policy_for`."""

    def decide(decision: Decision) -> Decision:
        row, keep, _ = decision
        if row.slimming:
            return Decision(row, True, "slimmed already")
        if keep:
            return decision
        if can_lose_files(row):
            return Decision(row, False, "keeps its weights, and can no longer be resumed from")
        if row.checkpoint.resumable is False:
            return Decision(row, True, "it holds weights only")
        return Decision(row, True, "no file shows that it holds optimizer state and no weights")

    return list(map(decide, by_policy))
