"""What a checkpoint's name tells: step, epoch, rank, metrics, and the series that it is part of."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from ckptflow.model.checkpoints import Checkpoint, StepKind

K = TypeVar("K")
T = TypeVar("T")
# Patterns stay strings, so that a scan compiles only those that it needs.
_EXTENSION = (
    r"(?:\.(?:pth|pt|ckpt|cptk|tar|weights|h5|hdf5|keras|safetensors|bin|nemo|msgpack|pkl|json"
    r"|zip|npz|pickle|state|joblib|pdparams|pdopt))+$"
)
_NUMBER = r"\d{1,18}(?!\d)"
_FLOAT = r"\d+\.\d+(?:e[-+]?\d+)?"
_STEP_WORD = r"(?:global_?)?steps?|iter(?:ation)?s?|itr?|updates?|ba"
_SCORE_WORD = r"loss|acc(?:uracy)?|auc|f1|m?iou|dice|psnr|bleu|wer|cer|ppl|map|mae|r?mse|reward"
_MONTH, _DAY = r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_HOUR, _MINUTE = r"(?:[01]\d|2[0-3])", r"[0-5]\d"
_TIME = rf"{_HOUR} [-_:.h] {_MINUTE} (?: [-_:.m] {_MINUTE} (?: \.\d{{1,9}} | s )? )?"
_PACKED_TIME = rf"{_HOUR} {_MINUTE} (?:{_MINUTE})?"
_MONTH_NAME = r"(?<![a-z]) (?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
# After a date with dashes, `_1500` is more often a step than three in the afternoon.
_DATE = rf"""
    (?: (?:19|20)\d\d [-_.] [01]\d [-_.] [0-3]\d | [0-3]\d [-_.] [0-3]\d [-_.] 20[12]\d
        | {_MONTH_NAME} [-_]? {_DAY} (?: [-_] 20[12]\d | (?= [-_] {_TIME} ) ) )
      (?: (?:[ _T+-]|--|__) {_TIME} (?!\d) | \( {_TIME} \) | [ T] \d{{4,6}}
        | [-_] (?!\d\d00(?!\d)|\d+000(?!\d)) {_PACKED_TIME} )?
  | 20[1-3]\d {_MONTH} {_DAY} (?: [-_T ]? {_PACKED_TIME} (?:\.\d{{1,9}})? | [-_T ] {_TIME} )?
  | [12]\d {_MONTH} {_DAY} [-_T] {_PACKED_TIME}
  | {_HOUR} : {_MINUTE} (?: : {_MINUTE} )? | {_HOUR} - {_MINUTE} - {_MINUTE}
  | 1[5-9]\d{{8}} (?<!000) (?: \.\d{{1,9}} | \d{{3}} )?
"""
DATE = rf"(?ix) (?<!\d) (?:{_DATE}) (?!\d)"
_TOKEN = rf"""(?ix)
    (?P<literal> \{{[^{{}}]*\}} | \([^()]*\) | \[[^\[\]]*\] | ^\d+\.[ ] )
  | (?<!\d) (?P<date>{_DATE}) (?! \d | [-_]?(?:steps?|iters?)(?![-_=]?[a-z\d]) )
  | (?<![a-z]) (?:{_STEP_WORD}) [-_=. ]{{0,2}} (?P<step>{_NUMBER}) (?P<thousands>k(?![a-z]))?
  | (?<![a-z]) (?:epochs?[-_=. ]{{0,2}} | ep[-_=]? | (?<!\d)e) (?P<epoch>{_NUMBER})
  | (?<![a-z]) rank [-_=]? (?P<rank>\d{{1,6}}) (?!\d)
  | (?<![a-z]) (?P<key> (?:(?:val|valid|eval|train|test)_)? (?:{_SCORE_WORD}) ) [-_]?
        (?P<score> {_FLOAT} | (?:nan|inf)(?![a-z]) )
  | (?<![a-z]) (?P<label> (?!(?:{_STEP_WORD}|epoch)[-_=]?\d) [a-z][a-z0-9_@]{{0,60}}? )
        (?<!step) (?<!epoch) = (?P<value> -?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|inf) )
  | (?<![\d.]) (?P<float> {_FLOAT} | \d+e-\d+ | (?<![a-z])nan(?![a-z]) )
  | (?<![a-z\d]) (?P<counted>{_NUMBER}) (?=[-_]?(?P<unit>steps?|iters?|epochs?)(?![-_=]?[a-z\d]))
  | (?: (?<![a-z\d]) | (?<=ckpt) | (?<=checkpoint) | (?<=model) | (?<=weights)
      | (?<=^opt) | (?<=optim) | (?<=optimizer) )
        (?P<bare>{_NUMBER}) (?![a-z])
  | (?<![a-z\d.]) (?P<kilo>\d{{1,9}}) k (?=(?:[-_]?(?:steps?|iters?))?$)
"""
UNFINISHED = r"incomplete|unfinished|in[-_]?progress|partial|writing|saving"
_SETTINGS = frozenset({"seed", "fold", "lr", "bs", "batch_size", "wd", "trial", "version"})
_SETTING_BEFORE = r"(?i)(?:seed|fold|version|trial|(?<![a-z])(?:run|bs|v))[-_]$"


class Name(NamedTuple):
    series: str
    step: int | None = None
    step_kind: StepKind = "unknown"
    epoch: float | None = None
    rank: int | None = None
    family: str | None = None
    revision: int = 0
    metrics: tuple[tuple[str, float], ...] = ()
    step_span: tuple[int, int] | None = None  # where the digits of `step` stand

    def as_save(self, name: str, format_name: str) -> Checkpoint:
        return Checkpoint(
            name,
            format_name,
            self.series,
            self.step,
            self.step_kind,
            rank=self.rank,
            epoch=self.epoch,
            revision=self.revision,
            family=self.family,
            metrics=self.metrics,
        )


@lru_cache(maxsize=4096)
def parse_name(name: str, unlabelled: StepKind = "unknown") -> Name:
    """Read a file's or folder's name. `unlabelled` says what a number without a label means."""
    if len(name) > 255:
        return Name(name)
    simple = re.fullmatch(r"checkpoint-([0-9]{1,18})", name)
    if simple and not (len(simple[1]) > 7 and re.fullmatch(DATE, simple[1])):
        return Name("checkpoint-{step}", int(simple[1]), unlabelled, step_span=simple.span(1))

    stem = re.sub(_EXTENSION, "", name)
    extension = name[len(stem) :]
    revision = 0
    if (extension == ".ckpt" or "=" in stem) and (version := re.search(r"-v(\d{1,6})$", stem)):
        stem, revision = stem[: version.start()], int(version[1])

    tokens = list(re.finditer(_TOKEN, stem))
    fields: dict[tuple[int, int], str] = {}
    numbers: dict[str, tuple[int, tuple[int, int]]] = {}
    metrics: dict[str, float] = {}
    for token in tokens:
        if token["date"]:
            fields[token.span()] = "*"
        elif token["score"] or token["value"]:
            key, group = (token["key"], "score") if token["key"] else (token["label"], "value")
            if key.lower() not in _SETTINGS:
                metrics[key] = float(token[group])
                fields[token.span(group)] = "*"
        elif token["counted"]:
            field = "epoch" if token["unit"].lower().startswith("e") else "step"
            numbers[field] = int(token["counted"]), token.span("counted")
        elif token["step"]:
            scale = 1000 if token["thousands"] and len(token["step"]) < 15 else 1
            numbers["step"] = int(token["step"]) * scale, token.span("step")
        elif token["epoch"]:
            numbers["epoch"] = int(token["epoch"]), token.span("epoch")
        elif token["rank"] and "lora" not in stem.lower():
            numbers["rank"] = int(token["rank"]), token.span("rank")

    step_kind: StepKind = "step"
    floats = [token for token in tokens if token["float"]]
    bare = [t for t in tokens if t["bare"] and not re.search(_SETTING_BEFORE, stem[: t.start()])]
    if "epoch" in numbers and "step" not in numbers:
        # The Saver appends its step to whatever name it was given: `epoch_3.ckpt-1500`.
        if bare and bare[-1].end() == len(name) and stem[: bare[-1].start()].endswith("-"):
            numbers["step"] = int(bare[-1]["bare"]), bare[-1].span()
    elif "step" not in numbers:
        step_kind = unlabelled
        field = "epoch" if unlabelled == "epoch" else "step"
        if bare:
            numbers[field] = int(bare[-1]["bare"]), bare[-1].span()
            counter = r"(?i)(?:model|checkpoint|ckpt)[-_](\d+)[-_]$"
            if outer := re.search(counter, stem[: bare[-1].start()]):
                fields[outer.span(1)] = "*"
        elif floats and re.fullmatch(r"[1-9]\d{0,15}\.0", floats[-1][0]):
            whole = floats.pop()
            numbers[field] = int(whole[0][:-2]), whole.span()
        elif tokens and tokens[-1]["kilo"]:
            numbers["step"] = int(tokens[-1]["kilo"]) * 1000, tokens[-1].span("kilo")
            step_kind = "step"

    for token in floats:
        if "e-" not in token[0] or "." in token[0]:  # `1e-4` is a learning rate
            fields[token.span()] = "*"
            if len(floats) == 1 and numbers:
                metrics["score"] = float(token[0])
    fields.update({span: f"{{{field}}}" for field, (_, span) in numbers.items()})

    family = None
    if "rank" in numbers:
        family = _fill(stem, fields) + extension
        del fields[numbers["rank"][1]]
    step, span = numbers.get("step") or numbers.get("epoch") or (None, None)
    if "step" not in numbers:
        step_kind = "epoch" if "epoch" in numbers else "unknown"
    return Name(
        series=_fill(stem, fields) + extension,
        step=step,
        step_kind=step_kind,
        epoch=float(numbers["epoch"][0]) if "epoch" in numbers else None,
        rank=numbers["rank"][0] if "rank" in numbers else None,
        family=family,
        revision=revision,
        metrics=tuple(metrics.items()),
        step_span=span,
    )


def parse_folder_name(name: str, unlabelled: StepKind) -> Name:
    """`checkpoint-N` is a step whoever wrote it; `checkpoint_N` may be a count of saves."""
    return parse_name(name, "step" if name.startswith("checkpoint-") else unlabelled)


def _fill(stem: str, fields: dict[tuple[int, int], str]) -> str:
    for (start, end), field in sorted(fields.items(), reverse=True):
        stem = stem[:start] + field + stem[end:]
    return stem


def is_numbered_save_name(name: str) -> bool:
    """Whether a folder's whole name is one that trainers give to a save, as in `step-100`."""
    return bool(
        re.fullmatch(r"(?:checkpoint|ckpt|(?:global_?)?step|iter(?:ation)?|epoch)[-_=]?\d+", name)
    )


def is_save_name(name: str) -> bool:
    """As `is_numbered_save_name`, or a name such as `best_model` or `last.ckpt`."""
    role, noun = "(?:best|last|latest|final)", "(?:checkpoint|ckpt|model)"
    return (
        is_numbered_save_name(name)
        or name.endswith(".ckpt")
        or bool(re.fullmatch(f"{role}(?:[-_]{noun})?|{noun}[-_]{role}", name))
    )


def is_backup_name(name: str) -> bool:
    return bool(re.search(r"(?i)[-_. ](?:backup|bak|old|orig|copy|\(\d+\))[-_ ]?\d*$|~$", name))


def final_name(name: str) -> str:
    """The name that a trainer will give a staged save once it is whole; else `name` itself."""
    before = r"^[._]?te?mp[-_.](?=(?:(?:checkpoint|ckpt|step|iter|epoch)[-_]?)?\d+$)"
    behind = rf"(?<=.)(?:\.orbax-checkpoint-tmp(?:-\d+)?|[-_.]tmp|(?<=\d)[-_.](?:{UNFINISHED}))$"
    return re.sub(f"{before}|{behind}", "", name)


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def without_digits(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def words_of(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
