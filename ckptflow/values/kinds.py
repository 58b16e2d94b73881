"""Tells parameters from optimizer state, and both from tensors that may be anything.

Healthy saves hold NaN and infinity in masks, observers, metrics and best scores. A name is a first
guess. State in the optimizer is proof.
"""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Sequence

from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.values import TensorKind
from ckptflow.values.layout import Guess, Tensor

_FULL_SIZE_STATE = "exp_avg|exp_avg_sq|momentum_buffer|square_avg"  # shaped like its parameter
_OPTIMIZER = re.compile(
    r"(?i:(?:^|[./_])(?:optim|optimi[sz]ers?|opt_state)(?:[./_\d]|$))|[a-z]Optim|^optimizer"
    rf"|[./](?:{_FULL_SIZE_STATE})$"
    r"|/(?:Adam\w*|Momentum|RMSProp|Adagrad|Adadelta|Ftrl)(?:_\d)?$|^beta\d_power"
)
_MASTER = re.compile(
    r"single_partition_of_fp32|fp32_(?:flat_)?groups|fp32_from_f"
    r"|master_(?:param|weight)|[./](?:fp32_)?param(?:[./]|$)"
)
_ASIDE = re.compile(
    r"(?i)(?:^|[./])(?:callbacks|loops|hyper_parameters|param_groups|_buffers|grads?|gradients"
    r"|\w*(?:scheduler|scaler|loss(?:es)?|criterion|metric|observer|rng|replay|history)s?"
    r"(?:_?(?:fn|fct|func|function|states?|state_dict))?)(?:[./]|$)"
)
_PARAMETER = re.compile(
    r"(?i)(?:^|[./])_?(?:(?:weight|bias)(?:_[gv]|_orig|_[ih][hr]\w*)?|(?:\w+_)?proj(?:_weight|_bias)?"
    r"|(?:\w+_)?kernel|gamma(?:_?\d)?|beta|embeddings?|\w+_embedding|pos_embed|(?:cls|mask)_token"
    r"|lora_\w+|w\d|a_log|dt_bias|logit_scale|flat_param(?:_\d+)?|original\d?)(?:\.default)?$"
)
_STATISTIC = re.compile(r"(?:running|moving)_(?:mean|var)")

# The keys of a tree of arrays.
_TREE_WEIGHTS = re.compile(
    r"(?!h(?:yper)?_?param)(?:\w+_)?(?:params|parameters)(?:_\w+)?|model_weights"
)
_TREE_OPTIMIZER = re.compile(
    r"(?i)(?:\w+_)?(?:(?:opt_?state|optim|optimi[sz]er)(?:\w|_\w+)?|opt(?:_\w|_?\d+)?)"
)
_TREE_ASIDE = re.compile(
    r"h(?:yper)?_?param\w*|config|cfg|args|acc_grads|\w*results_?|\w*(?:loss|dynamic)_scale"
)
_TREE_MOMENT = re.compile(r"\.(?:mu|nu|trace|sum_of_squares)\.")
_TREE_PARAMETER = re.compile(
    r"(?i)(?:[wb]|weights?|bias(?:es)?)_?\d*|params|scale|offset|coefs?_|intercepts?_"
)
_TREE_RECORD = re.compile(
    r"(?i)(?:^|_)(?:best|mask|loss|losses|metrics?|history|scores?|rewards?|acc|accuracy)(?:_|$)"
)


def guess(file: FileEntry, tensor: Tensor) -> Guess:
    name = tensor.name
    is_scalar = math.prod(tensor.shape) == 1
    if tensor.said:
        return tensor.said
    if tensor.is_leaf:
        return _guess_leaf(file, tensor)
    # Keras 3 names a model's weights after the optimizer that refers to them.
    if "/_trainable_variables/" in name:
        return "parameter"
    if is_aside(name):
        return "aside"
    if file.role == "optimizer" or _OPTIMIZER.search(name):
        if _MASTER.search(name):
            return "master"
        # Megatron pads its buckets with memory that it never initialised.
        if ".bucket_idx_" in name:
            return "statistic"
        return "aside" if is_scalar else "optimizer"
    if name.startswith("frozen_param_fragments"):  # ZeRO-3's share of what is not trained
        return "master"
    if _STATISTIC.search(name):
        return "statistic"
    is_mask = name.endswith("bias") and len(tensor.shape) > 1  # GPT-2's `attn.bias`
    if _PARAMETER.search(name) and not is_mask:
        return "parameter"
    if tensor.span.dtype == "float8_e8m0fnu":  # the scales of quantised weights
        return "master"
    return "aside" if is_scalar else "unknown"


def is_aside(name: str) -> bool:
    return bool(_ASIDE.search(name))


def _guess_leaf(file: FileEntry, tensor: Tensor) -> Guess:
    """The outermost key that tells decides, since an optimizer's state repeats the model's keys."""
    keys = re.split(r"[./]", _without_box(tensor.name))
    branch = "optimizer" if file.role == "optimizer" else None
    for key, inner in zip(keys, [*keys[1:], ""], strict=True):
        if branch != "weights" and (is_aside(key) or _TREE_ASIDE.fullmatch(key)):
            return "aside"
        if branch is None and _TREE_OPTIMIZER.fullmatch(key):
            # The optimizers of NNX and of early Flax hold their model.
            branch = {"model": None, "target": "weights"}.get(inner, "optimizer")
        elif branch is None and _TREE_WEIGHTS.fullmatch(key):
            branch = "weights"
    last = next((key for key in reversed(keys) if not key.isdecimal()), "")
    is_named = _PARAMETER.fullmatch(last) or _TREE_PARAMETER.fullmatch(last)
    is_moment = branch != "weights" and _TREE_MOMENT.search(tensor.name)
    if not (is_named or is_moment) and _TREE_RECORD.search(last):
        # The optimizer will tell whether a `mask_emb` is trained.
        return "unknown" if branch == "weights" and not last.endswith("mask") else "aside"
    if branch == "optimizer" or is_moment:
        if _MASTER.search(tensor.name):
            return "master"
        return "aside" if math.prod(tensor.shape) == 1 else "optimizer"
    if "batch_stats" in keys or _STATISTIC.search(last):
        return "statistic"
    if not tensor.shape:  # a setting is saved like a trained number
        return "unknown" if branch else "aside"
    if is_named and not (last == "bias" and len(tensor.shape) > 1):
        return "parameter"
    return "variable" if branch else "unknown"


def _is_among_weights(tensor: Tensor) -> bool:
    return tensor.is_leaf and any(map(_TREE_WEIGHTS.fullmatch, re.split(r"[./]", tensor.name)))


def _without_box(name: str) -> str:
    """NNX keeps each array in a variable."""
    return re.sub(r"[./](?:raw_)?value$", "", name)


def kinds_of(tensors: Sequence[tuple[FileEntry, Tensor, Guess]]) -> list[TensorKind | None]:
    """The guesses, corrected by what the optimizer keeps state for. None: not to be judged."""
    evidence = _Evidence(tensors)
    kinds: list[TensorKind | None] = []
    has_a_branch = any(
        _is_among_weights(t) for _, t, each in tensors if each not in ("optimizer", "aside")
    )
    for _, tensor, guessed in tensors:
        is_trained = evidence.is_trained(tensor)
        # Beside `params`, a `weights` or a `scale` may as well be a buffer's or a normaliser's.
        is_outside = has_a_branch and tensor.is_leaf and not _is_among_weights(tensor)
        guessed = "unknown" if guessed == "parameter" and is_outside else guessed
        if guessed in ("optimizer", "master"):
            kinds.append("optimizer" if guessed == "optimizer" else "parameter")
        elif guessed == "statistic":
            kinds.append("unsure")
        elif guessed == "parameter":
            kinds.append("frozen" if is_trained is False else "parameter")
        elif guessed == "variable" and is_trained is False:
            kinds.append("unsure")
        elif guessed == "variable":  # Keras does not say which variables are trained
            kinds.append("parameter" if tensor.is_leaf else "frozen")
        elif guessed == "unknown" and is_trained is not False:
            kinds.append("parameter" if is_trained else "unsure")
        else:
            kinds.append(None)
    return kinds


class _Evidence:
    """DCP, TensorFlow and Optax keep state under a parameter's name. Others show only its shape."""

    def __init__(self, tensors: Sequence[tuple[FileEntry, Tensor, Guess]]) -> None:
        owners: dict[tuple[str, str], tuple[int, ...]] = {}
        model: dict[tuple[str, str], tuple[tuple[int, ...], Guess]] = {}
        self._owners: set[tuple[str, tuple[int, ...]]] = set()
        self._leaves: set[tuple[str, tuple[int, ...]]] = set()
        self._slots: set[tuple[int, ...]] = set()  # the shapes of a Keras optimizer's variables
        for file, tensor, guessed in tensors:
            # The ranks of a distributed checkpoint hold pieces of one tensor.
            place = posixpath.dirname(file.path) if file.path.endswith(".distcp") else file.path
            owner, _, last = tensor.name.rpartition(".")
            if tensor.is_leaf:
                if guessed == "optimizer" and (moment := _TREE_MOMENT.search(tensor.name)):
                    self._leaves.add((_without_box(tensor.name[moment.end() :]), tensor.shape))
            elif tensor.said == "optimizer":
                self._slots.add(tensor.shape)
            elif guessed in ("parameter", "unknown"):
                model[place, tensor.name] = tensor.shape, guessed
            elif re.fullmatch(_FULL_SIZE_STATE, last):
                owners[place, owner] = tensor.shape
                self._owners.add((owner.partition("state.")[2], tensor.shape))
            elif guessed == "optimizer":
                owner, is_slot, _ = tensor.name.partition("/.OPTIMIZER_SLOT/")
                owner = owner if is_slot else tensor.name.rpartition("/")[0]
                self._owners.add((owner, tensor.shape))
        self._owners = {each for each in self._owners if each[0] and not each[0].isdecimal()}
        self._states = Counter(owners.values())
        self._all = Counter(shape for shape, _ in model.values())
        self._named = Counter(shape for shape, guessed in model.values() if guessed == "parameter")
        # Flat partitions, and the state of another model, say nothing about these tensors.
        shapes = [shape for shape in self._states if math.prod(shape) > 1]
        self._mirrors = bool(shapes) and all(shape in self._all for shape in shapes)

    def is_trained(self, tensor: Tensor) -> bool | None:
        name, shape = tensor.name, tensor.shape
        if tensor.is_leaf:
            tails = (_without_box(name).split(".", prefixes)[-1] for prefixes in range(5))
            return any((tail, shape) in self._leaves for tail in tails) or None
        if tensor.said == "variable":
            return False if self._slots and shape not in self._slots else None
        if any((name.split(".", prefixes)[-1], shape) in self._owners for prefixes in range(3)):
            return True
        if not self._mirrors:
            return None
        if self._states[shape] == self._all[shape]:
            return True
        # The tensors that are named like parameters may account for all the state of this shape.
        is_spare = self._states[shape] == self._named[shape]
        return False if is_spare or not self._states[shape] else None
