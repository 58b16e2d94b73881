"""Which of a run's metrics matter most, which end of each is good, and saves in that order."""

import math
import re
from collections.abc import Iterable, Sequence

from ckptflow.errors import UsageError
from ckptflow.model.checkpoints import Mode
from ckptflow.model.versions import Version
from ckptflow.text import near_names

_WELL_KNOWN: dict[Mode, str] = {
    "min": r"[a-z]*loss(?:es)?|err(?:or)?s?(?: rate)?|[wct]er|nll|ppl|perplexity|bp[bcw]|fid|kid"
    r"|fvd|lpips|brier|r?msl?e|map?e|smape|ece|cross ?entropy|bits per (?:byte|char|dim)",
    "max": r"m?acc|accuracy|(?:macro|micro)?f ?1|m?auc|auroc|auprc|(?:sacre)?bleu"
    r"|precision|prec|recall|m?ap|m?iou|dice|psnr|ssim|rewards?|returns?|top ?\d+|exact(?: match)?"
    r"|em|pearsonr?|spearmanr?|matthews|mcc|r ?2|ndcg|mrr|meteor|chrf|cider|bertscore|fitness"
    r"|rouge(?: ?l(?:sum)?)?|(?:win|success|pass) ?rate|pass(?: at)? (?:\d+|k)"
    r"|mmlu(?: pro)?|hella ?swag|gsm 8 ?k|human ?eval|mbpp|arc (?:c|e|challenge|easy)|piqa|gpqa"
    r"|wino ?grande|truthful ?qa|if ?eval|bbh|boolq",
}
# After the metric's own word, these say only where or how it was measured.
_QUALIFIER = (
    r"\d+|[bk]|at|top|score|correlation|val|valid|validation|eval|train|training|test|dev|epoch"
    r"|step|mean|avg|average|total|best|ema|macro|micro|weighted|dataloader|idx"
)
# Before it, these make it another quantity.
_TURNED = (
    r"\b(?:neg|negative|negated|minus|non|not|false|inv|inverse|inverted|delta|diff|change|drop"
    r"|std|var|gap|to|per|of|until|self)\b"
)


def words_of_metric(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Za-z])(?=\d)", " ", name)
    return re.sub(r"[\W_]+", " ", spaced.lower()).strip()


def well_known_mode(metric: str) -> Mode | None:
    """The last word that names anything decides: `loss_scale` is no loss, `top1_err` no score."""
    words = words_of_metric(re.sub(r"(?<![a-z\d])1 ?- ?(?=\D)", "minus ", metric[-200:]))
    for mode, names in _WELL_KNOWN.items():
        if found := re.search(rf"\b(?:{names})(?: (?:{_QUALIFIER}))*$", words):
            # `dice_loss` is a loss, but `loss_dice` is no score.
            turned = rf"{_TURNED}|\b(?:{_WELL_KNOWN['min']})\b" if mode == "max" else _TURNED
            return None if re.search(turned, words[: found.start()]) else mode
    return None


def trainers_mode(versions: Sequence[Version], metric: str) -> Mode | None:
    """By the last save of each series that has the metric."""
    last = {row.series: row for row in versions if metric in row.metrics}
    modes = {row.modes[metric] for row in last.values() if metric in row.modes}
    return modes.pop() if len(modes) == 1 else None


def mode_of(versions: Sequence[Version], metric: str, given: Mode | None = None) -> Mode | None:
    return given or trainers_mode(versions, metric) or well_known_mode(metric)


def ends_to_keep(versions: Sequence[Version], metric: str, given: Mode | None) -> list[Mode]:
    """Both, unless all that is known agrees. A trainer has a default too, which may not fit."""
    known = {given} if given else {trainers_mode(versions, metric), well_known_mode(metric)}
    return sorted(filter(None, known)) or ["max", "min"]


def has_metric(versions: Sequence[Version], metric: str) -> bool:
    return any(metric in version.metrics for version in versions)


def lacking_metric(versions: Sequence[Version], metric: str) -> str:
    known = {name for version in versions for name in version.metrics}
    return f"no checkpoint has a metric {metric!r}. {near_names(metric, known)}"


def require_mode(versions: Sequence[Version], metric: str, given: Mode | None) -> Mode:
    """For a metric that a person has just typed, who can be asked."""
    if not has_metric(versions, metric):
        raise UsageError(lacking_metric(versions, metric))
    if mode := mode_of(versions, metric, given):
        return mode
    raise UsageError(
        f"nothing says whether a low or a high {metric!r} is better. Give --mode min or --mode max."
    )


def rank_by_metric(versions: Sequence[Version], metric: str, mode: Mode) -> list[Version]:
    """Those that have the metric, best first. NaN is worst; of equals the later one is better."""
    sign = 1 if mode == "min" else -1
    scored = [
        ((not math.isfinite(value), sign * value if math.isfinite(value) else 0, -index), version)
        for index, version in enumerate(versions)
        if (value := version.metrics.get(metric)) is not None
    ]
    ranked = [version for _, version in sorted(scored, key=lambda pair: pair[0])]
    return [version for version in ranked if not version.is_copy] or ranked  # not a fork's parent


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
