"""Which of a run's metrics matter most, going by their names."""

import re
from collections.abc import Iterable

from ckptflow.history.ranking import well_known_mode, words_of_metric

_LOSS = re.compile(r"loss|\b(nll|ppl|perplexity|mse|rmse|mae|wer|cer|bpb|bpc|error)\b")
_THROUGHPUT = re.compile(
    r"\bper (s|sec|secs|second|seconds|min|minute|hour|gpu|device)\b|\w s$|throughput|flop"
    r"|\b(runtime|time|timing|duration|elapsed|speed|seconds|secs?|ms|eta|[fstw]ps|[mh]fu)\b"
    r"|\b(mem|memory)\b"
)
_HELD_OUT = re.compile(r"\b(eval|val|valid|validation|dev|test)\b")
LOSS, SCORE, OTHER, THROUGHPUT = range(4)


def kind_of(name: str) -> int:
    words = words_of_metric(name)
    if _THROUGHPUT.search(words) and not words.endswith("loss"):
        return THROUGHPUT
    if _LOSS.search(words):
        return OTHER if re.search(r"\bscal(e|er|ing)\b", words) else LOSS
    return SCORE if well_known_mode(name) == "max" else OTHER


def is_held_out(name: str) -> bool:
    return bool(_HELD_OUT.search(words_of_metric(name)))


def by_importance(names: Iterable[str]) -> list[str]:
    """Losses, then scores, then the rest. Throughput is last, so it is the first to be left out."""

    def rank(name: str) -> tuple[int, bool, bool, int, str]:
        return kind_of(name), not is_held_out(name), "loss" not in name.lower(), len(name), name

    return sorted(set(names), key=rank)


def telling_metrics(names: Iterable[str]) -> list[str]:
    """Those that say how good a model is: on held-out data first, then losses before scores."""
    judging = [name for name in by_importance(names) if kind_of(name) <= SCORE]
    return sorted(judging, key=lambda name: not is_held_out(name))
