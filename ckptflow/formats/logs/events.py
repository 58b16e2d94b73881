"""The scalars in TensorBoard's event files, under the names that their trainer has for them."""

import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO

from ckptflow.formats.common.damage import MIB, DamageError, corrupt
from ckptflow.formats.containers.wire import Cursor, crc32c, protobuf_fields
from ckptflow.model.logs import Entry, Omissions, Style

HEAD = struct.Struct("<QI")  # a record's length, and the checksum of that
_LONGEST_SCALARS = MIB  # a longer record is a picture or a graph
# By a tensor's type: its form as bytes, and the field that has it otherwise.
_TYPES = {1: ("<f", 5), 2: ("<d", 6), 3: ("<i", 7), 9: ("<q", 10), 19: ("<e", 13)}
_EVENTS, _KERAS, _TRAINER = Style("events"), Style("keras_events"), Style("trainer_events")
_TRAINERS_MARK, _TRAINERS_END = "args/text_summary", "train/train_runtime"

_TORN = "the last record is cut short"
_AFTER_TRAINING = "it was logged after training, when the Trainer may have loaded its best model"

Scalars = dict[str, float | None]  # None for a text, a picture or a histogram


def _masked(data: bytes) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_event_file(head: bytes) -> bool:
    return len(head) >= HEAD.size and HEAD.unpack_from(head)[1] == _masked(head[:8])


class EventFolder:
    """Its files are read oldest first, since one tells how to take the next."""

    def __init__(self, name: str, prefix: str, omissions: Omissions) -> None:
        """`prefix` goes before tags that writers in other folders may have too."""
        self._name, self._prefix, self._omissions = name, prefix, omissions
        self._is_trainers = False
        self._ended_at: int | None = None

    def read(self, file: BinaryIO, name: str) -> Iterator[Entry]:
        """Lightning ends each row with its epoch, so values wait for one while the step stays."""
        row: dict[str, float] = {}
        row_step, row_time = 0, 0.0
        for index, record in enumerate(_records(file, name, self._omissions)):
            time, step, scalars = _event(record)
            if index == 0:
                yield Entry({}, _EVENTS, time=time)  # when its writer was started
            self._is_trainers |= _TRAINERS_MARK in scalars
            for tag, value in scalars.items():
                if value is None or tag == "hp_metric":
                    continue
                if row and (step != row_step or self._prefix + tag in row):
                    yield Entry(row, _EVENTS, row_step, None, row_time)
                    row = {}
                if self._is_trainers:
                    yield from self._of_trainer(tag, value, step, time)
                elif tag.startswith("epoch_") and self._name in ("train", "validation"):
                    metric = "val_" * (self._name == "validation") + tag.removeprefix("epoch_")
                    yield Entry({metric: value}, _KERAS, None, step, time)
                elif tag == "epoch":
                    yield Entry(row, _EVENTS, step, value, row_time)
                    row = {}
                elif not re.fullmatch(r"evaluation_.*_vs_iterations", tag):  # Keras' second copy
                    row[self._prefix + tag], row_step, row_time = value, step, time
        if row:
            yield Entry(row, _EVENTS, row_step, None, row_time)

    def _of_trainer(self, tag: str, value: float, step: int, time: float) -> Iterator[Entry]:
        metric = re.sub("^(eval|test)/", r"\1_", tag).removeprefix("train/")
        self._ended_at = step if tag == _TRAINERS_END else self._ended_at
        if metric == "epoch" or (step == self._ended_at and tag.startswith("train/")):
            return
        if step == self._ended_at:
            self._omissions.add(_AFTER_TRAINING, [metric], f"step {step}")
        else:
            yield Entry({metric: value}, _TRAINER, step, None, time)


_is_length = lru_cache(maxsize=1024)(is_event_file)


def _records(file: BinaryIO, name: str, omissions: Omissions) -> Iterator[bytes]:
    size, at = file.seek(0, 2), file.seek(0)
    while at < size and len(head := file.read(HEAD.size)) == HEAD.size:
        if not _is_length(head):
            raise corrupt(f"is damaged at byte {at:,}")
        length = HEAD.unpack(head)[0]
        if (end := at + HEAD.size + length + 4) > size:
            break
        if length > _LONGEST_SCALARS:
            file.seek(end)
        elif _masked(data := file.read(length)) == int.from_bytes(file.read(4), "little"):
            yield data
        elif end < size:
            raise corrupt(f"is damaged at byte {at:,}")
        else:
            break
        at = end
    if at < size:
        omissions.add(_TORN, row=f"the end of {name}")


def _event(record: bytes) -> tuple[float, int, Scalars]:
    try:
        fields = dict(protobuf_fields(record))
        time, step, summary = fields.get(1, 0), fields.get(2, 0), fields.get(5, b"")
        if isinstance(time, int) and isinstance(step, int) and isinstance(summary, bytes):
            values = (each for _, each in protobuf_fields(summary) if isinstance(each, bytes))
            return _from_bits("<d", time), step, dict(map(_value, values))
    except (DamageError, struct.error, OverflowError):
        pass
    raise corrupt("holds records that are no events")


def _value(data: bytes) -> tuple[str, float | None]:
    fields = dict(protobuf_fields(data))
    tag, simple, tensor = fields.get(1), fields.get(2), fields.get(8)
    name = tag.decode(errors="replace") if isinstance(tag, bytes) else ""
    if isinstance(simple, int):
        return name, _from_bits("<f", simple)
    return name, _scalar(dict(protobuf_fields(tensor))) if isinstance(tensor, bytes) else None


def _scalar(tensor: dict[int, int | bytes]) -> float | None:
    kind = tensor.get(1)
    if not isinstance(kind, int) or kind not in _TYPES or tensor.get(2):  # it has a shape
        return None
    form, field = _TYPES[kind]
    content = tensor.get(4) or tensor.get(field, 0)
    if isinstance(content, int):
        return _from_bits(form, content)
    if 4 in tensor or form in ("<f", "<d"):
        return float(struct.unpack(form, content)[0])
    return _from_bits(form, Cursor(content).varint())


def _from_bits(form: str, bits: int) -> float:
    return float(struct.unpack_from(form, bits.to_bytes(10, "little"))[0])
