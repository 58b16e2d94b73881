"""Pointer files of any trainer: one line, or JSON, that names the save to resume from."""

import json
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from ckptflow.formats.common.content import is_pickle
from ckptflow.formats.common.damage import MIB, DamageError, LimitError, corrupt
from ckptflow.formats.common.decoding import as_dict, base_name, parse_json
from ckptflow.formats.common.draft import MAX_POINTER_BYTES, RunDraft, no_name, parse_pointer
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.hints import has_model_suffix, is_plain_save_name
from ckptflow.formats.common.names import is_save_name, parse_name, word_set, words_of
from ckptflow.model.checkpoints import FINAL_MODEL, Pointer
from ckptflow.text import decode_text

_MAX_MALFORMED_BYTES = 65536  # a larger file is rather a save of an unknown kind
_NEWEST = word_set("latest last newest current resume tracker")
_NOUNS = word_set("checkpoint checkpoints checkpointed ckpt ckpts save saves saved snapshot")
_FILLERS = word_set(
    "step global iteration iter epoch model path dir name file from manager state index info "
    "list manifest txt json"
)
_PLACES = word_set("path dir file")
_COUNTERS = word_set("step global iteration iter epoch")
# Of a record: a key with its value, a figure, an item, a comment, or punctuation.
_FIELD = re.compile(
    r"""["'{]*[\w .-]+["']? *[:=].*|(?:\w+ )?[-+.,:\deTZ ]*\d|(?:- |["#\[]).*|[]{},]*|---"""
)


def claim_pointers(draft: RunDraft) -> None:
    """Those that no format has taken. One that is malformed is reported, whoever took it."""
    names = [
        save.name for save in draft.checkpoints if save.name != FINAL_MODEL and not save.listed
    ]
    if not names:
        return
    for taken in [each for each in draft.pointers if must_point(each.path)]:
        if not _may_mean_a_save(taken.target, names, draft.folder):
            draft.pointers.remove(taken)
            draft.refuse_state_file(taken.path, no_name().cause)
    for name in sorted(filter(_may_point, draft.unclaimed_files)):
        try:
            (_claim_json if name.endswith(".json") else _claim_line)(draft, name, names)
        except (LimitError, RecursionError):
            continue  # it is something else
        except DamageError as error:
            draft.refuse_state_file(name, error.cause)


def _claim_line(draft: RunDraft, name: str, names: Collection[str]) -> None:
    try:
        data = draft.folder.read(name, _MAX_MALFORMED_BYTES)
    except LimitError:
        if must_point(name) and _is_blank(draft.folder, name):
            raise no_name() from None
        raise
    if data.startswith((b"#!", b"PK\3\4")) or is_pickle(data):
        return
    try:
        text = parse_pointer(data)
    except DamageError:
        if must_point(name) and not _is_a_record(name, decode_text(data, "replace"), names):
            raise
        return
    if target := _save_named(text, names):
        draft.take_state_file(name)
        draft.pointers.append(Pointer(name, target))
    elif must_point(name) and not _may_mean_a_save(text, names, draft.folder):
        raise no_name()


def _is_blank(folder: Folder, name: str) -> bool:
    """As a crash leaves a file: zeros, behind a name at most."""
    head, tail = (folder.peek(name, side * _MAX_MALFORMED_BYTES) for side in (1, -1))
    return len(head.rstrip(b"\0")) < 256 and set(tail[256:]) == {0}


def _is_a_record(name: str, text: str, names: Collection[str]) -> bool:
    """Whether these lines are a trainer's own form around a save's name. That is not followed."""
    if "\0" in text or not _named_in(text, names):
        return False
    fields = (each.strip() for each in re.split(r"[\n\t]", text))
    bare = [each for each in fields if not _FIELD.fullmatch(each)]
    if not all(_may_be_a_name(base_name(each), names) for each in bare):
        return False
    is_a_list = bool(words_of(name) & {"checkpoints", "ckpts"})
    return is_a_list or len({parse_name(base_name(each)).series for each in bare}) == len(bare)


def _may_be_a_name(text: str, names: Collection[str]) -> bool:
    return text in names or (parse_name(text).step is not None and not _is_garbled(text, names))


def _is_garbled(text: str, names: Collection[str]) -> bool:
    """A save's name that has run into another, or into words that are no figures about it."""
    if len(text) > 255 or re.search(r"([A-Za-z][A-Za-z_=-]{2,})\d+(?:\.\w+?)?\1\d", text):
        return True
    held = (name for name in names if name in text and not name.isdecimal())
    if (name := max(held, key=len, default=None)) is None:
        return False
    before, _, after = text.partition(name)
    is_another_name = re.fullmatch(r"(?:[\w.=-]*[-_.])?", before) and re.fullmatch(
        r"(?:[-_.\d][\w.=-]*)?", after
    )
    return not (is_another_name or re.search(r"[:=]|\s\d|\d\s|,\d|\d,", f"{before}|{after}"))


def _claim_json(draft: RunDraft, name: str, names: Collection[str]) -> None:
    content = parse_json(draft.folder.read(name, 4 * MIB))
    values = _newest_values(content, bool(words_of(name) & _NEWEST))
    if target := next(filter(None, (_save_named(value, names) for value in values)), None):
        draft.take_state_file(name)
        draft.pointers.append(Pointer(name, target))
        return
    if must_point(name) and _points_nowhere(content, names, draft.folder):
        raise corrupt("the JSON names no checkpoint")
    for key, value in as_dict(content).items():
        is_meant = must_point(key) and isinstance(value, str)
        if is_meant and not _may_mean_a_save(base_name(value), names, draft.folder):
            raise corrupt(f"the value of {key!r} is not the name of a checkpoint")
    if any(base_name(str(each)) in names for each in _leaves(content)):
        draft.take_state_file(name)


def _is_pointing_key(key: str) -> bool:
    return set() < words_of(key) <= _NEWEST | _NOUNS | _PLACES | _COUNTERS


def _points_nowhere(parsed: object, names: Collection[str], folder: Folder) -> bool:
    """Whether it names no save, by itself or under its keys for one. Scores are no pointer."""
    if not (parsed and isinstance(parsed, dict | list)):
        return not _may_mean_a_save(str(parsed), names, folder)
    content = as_dict(parsed)
    values = [value for key, value in content.items() if _is_pointing_key(key)]
    if not values or any(type(v) is float and "time" not in k for k, v in content.items()):
        return False
    texts = [base_name(str(leaf)) for leaf in _leaves(values) if leaf not in (None, "")]
    if any(_may_mean_a_save(text, names, folder) for text in texts):
        return False
    return not texts or len(values) == len(content)


def _may_mean_a_save(text: str, names: Collection[str], folder: Folder) -> bool:
    """It may name one that is gone, or name it in a way that only its trainer knows."""
    if text in names or not text.isprintable():
        return bool(_save_named(text, names))
    if re.fullmatch(r"[0-9][-0-9.:,_ T]*", text) or folder.holds(text):
        return True
    if _is_garbled(text, names):
        return False
    steps = {parse_name(name).step for name in names} - {None}
    if not steps:  # then any word could be a save's
        return not any(name.startswith(text) for name in names)
    is_named = is_save_name(text) or is_plain_save_name(text) or has_model_suffix(text)
    is_stem = any(text == name.rpartition(".")[0] for name in names)
    has_step = not steps.isdisjoint(map(int, re.findall(r"[0-9]{1,18}", text)))
    return is_named or is_stem or has_step or bool(_save_named(text, names))


def _named_in(text: str, saves: Collection[str]) -> set[str]:
    words = re.split(r"[\s/\"'=,]+", text)
    return {word for word in words if word in saves}


def pointed_from_above(name: str, data: bytes, saves: Collection[str]) -> str | None:
    """The save that a run file names, if it is a pointer that lies above the saves' folder."""
    if not _may_point(name) or len(data) > MAX_POINTER_BYTES:
        return None
    named = _named_in(decode_text(data, "replace"), saves)
    return named.pop() if len(named) == 1 else None


def is_pointed_at(draft: RunDraft, names: Collection[str]) -> bool:
    """Whether a one-line pointer names one of these. A link may as well name an experiment."""
    for name in filter(_may_point, draft.unclaimed_files):
        with suppress(DamageError):
            if parse_pointer(draft.folder.read(name, MAX_POINTER_BYTES)) in names:
                return True
    return False


def _may_point(name: str) -> bool:
    if len(name) > 64 or not (name.islower() or name.isupper()) or re.search(r"\d", name):
        return False
    words = words_of(name)
    return bool(words & (_NEWEST | _NOUNS)) and words <= _NEWEST | _NOUNS | _FILLERS


def must_point(name: str) -> bool:
    """Unlike `last_epoch.txt` or `checkpoints.txt`, a file of this name has no other use."""
    words = words_of(name) - {"txt", "json"}
    is_bare = len(words) == 1 and words <= {"latest", "last", "newest"}
    says_both = words & _NEWEST and words & (_NOUNS - {"save", "saves", "saved"})
    return _may_point(name) and (is_bare or bool(says_both))


def written_anew(name: str, data: bytes, save: str, folder: str) -> bytes | None:
    """For a pointer of which no sound form is known. Its name or its keys say what it holds."""
    step = parse_name(save).step

    def value_for(label: str) -> int | str:
        return step if step is not None and words_of(label) & _COUNTERS else save

    if not must_point(name):
        return None
    if not name.endswith(".json"):
        return str(value_for(name)).encode(errors="surrogateescape")
    with suppress(DamageError):
        content = as_dict(parse_json(data))
        filled = {
            key: posixpath.join(folder, save) if words_of(key) & _PLACES else value_for(key)
            for key, value in content.items()
            if _is_pointing_key(key) and not isinstance(value, dict | list)
        }
        return json.dumps(content | filled, indent=1).encode() if filled else None
    return None


def _is_newest_key(key: str) -> bool:
    words = words_of(key)
    return bool(words & _NEWEST) and not words & {"best", "loss", "lr", "time", "eval"}


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _newest_values(content: Any, is_about_newest: bool) -> Iterator[str]:
    """Names first. A number counts only under a key that calls it a step."""
    items = content.items() if isinstance(content, dict) else ()
    chosen = [(key, value) for key, value in items if _is_newest_key(key)]
    if is_about_newest and not chosen:
        chosen = [(k, v) for k, v in items if "best" not in k and not isinstance(v, list)]
    yield from (leaf for _, value in chosen for leaf in _leaves(value) if isinstance(leaf, str))
    yield from (str(value) for key, value in chosen if type(value) is int and _counts_steps(key))


def _counts_steps(key: str) -> bool:
    return bool(words_of(key) & {"step", "iteration", "iter", "checkpoint"}) or key in _NEWEST


def _save_named(text: str, names: Collection[str]) -> str | None:
    if re.fullmatch(r"[0-9]{1,18}", text) and text not in names:
        return next((name for name in sorted(names) if parse_name(name).step == int(text)), None)
    parts = text.replace("\\", "/").split("/")
    if found := next((part for part in reversed(parts) if part in names), None):
        return found
    parsed = parse_name(base_name(text))  # it may be gone from the disk
    is_alike = parsed.step is not None and any(parse_name(n).series == parsed.series for n in names)
    return base_name(text) if is_alike else None


def redirected(
    data: bytes, old: str | None, new: str, folder: str, absent: Collection[str]
) -> bytes:
    """The file as its trainer would have written it for the save `new` in `folder`.

    `old` is the save that it names now. Saves that are `absent` leave its lists.
    """
    numbers = parse_name(old or "").step, parse_name(new).step

    def moved(text: str, was: str, now: str) -> str:
        found = re.search(rf"(?:^|(?<=/)){re.escape(was)}(?=/|$)", text)
        if found is None:
            return text
        head = posixpath.join(folder, "") if text.startswith("/") else text[: found.start()]
        return head + now + text[found.end() :]

    def renamed(value: Any, key: str = "step") -> Any:
        if isinstance(value, dict):
            return {inner: renamed(each, inner) for inner, each in value.items()}
        is_number = None not in numbers and _counts_steps(key)
        if isinstance(value, str) and old:
            if is_number and value.isdecimal() and value != old and int(value) == numbers[0]:
                return str(numbers[1]).zfill(len(value) if value[0] == "0" else 0)
            return moved(value, old, new)
        return numbers[1] if is_number and type(value) is int and value == numbers[0] else value

    def names_in(value: Any) -> set[str]:
        return {base_name(leaf) for leaf in _leaves(value) if isinstance(leaf, str)}

    text = decode_text(data, "surrogateescape")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict | list):
        line = text.strip()
        turned = text.replace(line, renamed(line))
        return data if turned == text else turned.encode(errors="surrogateescape")

    def present(items: list[Any]) -> list[Any]:
        return [item for item in items if names_in(item).isdisjoint(absent)]

    if isinstance(content, list):
        result: Any = present(content)
    else:
        lists = {key: present(value) for key, value in content.items() if isinstance(value, list)}
        has_key = any(map(_is_newest_key, content))
        result = content | lists
        for key, value in content.items():
            if key in lists or "best" in key or (has_key and not _is_newest_key(key)):
                continue
            # An entry of a list describes the new save better than the old entry, renamed, does.
            entries = (each for items in lists.values() for each in items if new in names_in(each))
            alike = (e for e in entries if isinstance(e, dict) and isinstance(value, dict))
            result[key] = next(alike, None) or renamed(value, "step" if key in _NEWEST else key)
        for key, items in lists.items():
            earlier = [item for item in content[key] if old in names_in(item)]
            if earlier and not any(new in names_in(item) for item in items):
                items.append(renamed(earlier[-1]))
    return data if result == content else json.dumps(result, indent=1).encode()
