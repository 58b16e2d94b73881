"""The outline of a pickle, from its opcodes alone: nothing that it names is imported or called."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

from ckptflow.formats.common.damage import (
    MAX_PICKLE_BYTES,
    MAX_PICKLE_NESTING,
    MIB,
    LimitError,
    corrupt,
    truncated,
)

MAX_OPCODES = 5_000_000
MAX_INDEX_OPCODES = 100_000_000  # DCP's metadata grows with tensors times ranks
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LONGEST_HELD = 1 << 14  # bytes of a string
# The width of the length, and the encoding. Before protocol 3, bytes are spelt as Latin-1 text.
_COUNTED = {
    "BINBYTES": (4, None),
    "BINBYTES8": (8, None),
    "BYTEARRAY8": (8, None),
    "BINSTRING": (4, "latin-1"),
    "BINUNICODE": (4, "utf-8"),
    "BINUNICODE8": (8, "utf-8"),
}
_LINES = {"UNICODE": (0, "raw_unicode_escape"), "STRING": (1, "unicode_escape")}  # and its quotes


@dataclass(frozen=True, slots=True)
class Blob:
    """Where a long string lies, such as the values of an array. It is not read."""

    start: int
    size: int
    encoding: str | None = None


class Call:
    """An object that loading would build: its class or function, arguments and state."""

    __slots__ = ("arguments", "function", "state")

    def __init__(self, function: str, arguments: tuple[Any, ...] = ()) -> None:
        self.function = function
        self.arguments = arguments
        self.state: Any = None


_CONTAINERS = (dict, list, tuple, Call)


def fields_of(value: object) -> dict[Any, Any]:
    """The items of a mapping or the attributes of an object."""
    if isinstance(value, Call):
        value = value.state
    return value if isinstance(value, dict) else {}


class Outline:
    def __init__(self, stream: IO[bytes], size: int, max_opcodes: int = MAX_OPCODES) -> None:
        self.storages: list[tuple[Any, ...]] = []  # persistent ids: where PyTorch keeps tensor data
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        try:
            self.value = self._run(stream, size, max_opcodes)
        except (ValueError, IndexError, KeyError, OverflowError, DeprecationWarning):
            if stream.tell() >= size:
                raise truncated("the pickle breaks off") from None
            raise corrupt("the pickle is malformed") from None

    def _run(self, stream: IO[bytes], size: int, max_opcodes: int) -> Any:
        memo = self._memo
        for count, (name, argument) in enumerate(_opcodes(stream, size)):
            if count > max_opcodes:
                raise LimitError("the pickle", max_opcodes, "opcodes")
            if name in ("BINPUT", "LONG_BINPUT", "PUT"):
                memo[argument] = self._stack[-1]
            elif name == "MEMOIZE":
                memo[len(memo)] = self._stack[-1]
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                self._stack.append(memo[argument])
            elif argument is None:
                self._apply(name)
            elif name in ("GLOBAL", "INST"):
                arguments = tuple(self._pop_to_mark()) if name == "INST" else ()
                self._stack.append(Call(argument.replace(" ", "."), arguments))
            elif name not in ("PROTO", "FRAME"):
                self._stack.append(argument)
        if count > MAX_PICKLE_NESTING:
            _check_nesting(self._stack[-1])
        return self._stack.pop()

    def _apply(self, name: str) -> None:
        stack = self._stack
        if name == "MARK":
            if len(self._outer_stacks) >= MAX_PICKLE_NESTING:
                raise LimitError("the pickle's nesting", MAX_PICKLE_NESTING, "levels")
            self._outer_stacks.append(stack)
            self._stack = []
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in _TUPLE_LENGTHS:
            stack.append(tuple([stack.pop() for _ in range(_TUPLE_LENGTHS[name])][::-1]))
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            if name == "NEWOBJ_EX":
                stack.pop()
            arguments = stack.pop()
            function = stack[-1].function if isinstance(stack[-1], Call) else ""
            if function in ("collections.OrderedDict", "collections.defaultdict"):
                stack[-1] = {}
            else:
                stack[-1] = Call(function, arguments if isinstance(arguments, tuple) else ())
        elif name == "EMPTY_DICT":
            stack.append({})
        elif name in ("EMPTY_LIST", "EMPTY_SET"):
            stack.append([])
        elif name in ("SETITEM", "SETITEMS", "DICT"):
            items = [stack.pop(-2), stack.pop()] if name == "SETITEM" else self._pop_to_mark()
            if name == "DICT":
                self._stack.append({})
            _set_items(self._stack[-1], items)
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            items = [stack.pop()] if name == "APPEND" else self._pop_to_mark()
            if isinstance(self._stack[-1], list):
                self._stack[-1].extend(items)
        elif name in ("TUPLE", "LIST", "FROZENSET", "OBJ"):
            items = self._pop_to_mark()
            self._stack.append(tuple(items) if name == "TUPLE" else items)
        elif name == "BUILD":
            state = stack.pop()
            if isinstance(stack[-1], Call) and stack[-1].state is None:
                stack[-1].state = state
        elif name == "STACK_GLOBAL":
            attribute, module = stack.pop(), stack.pop()
            named = isinstance(module, str) and isinstance(attribute, str)
            stack.append(Call(f"{module[:200]}.{attribute[:200]}" if named else ""))
        elif name == "BINPERSID":
            if isinstance(stack[-1], tuple):
                self.storages.append(stack[-1])
        elif name == "POP_MARK" or (name == "POP" and not stack):
            self._pop_to_mark()
        elif name == "POP":
            stack.pop()
        elif name in ("DUP", "NEXT_BUFFER"):
            stack.append(stack[-1] if name == "DUP" else None)

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer_stacks.pop()
        return items


def _check_nesting(value: object) -> None:
    """Containers of one item are nested without a mark, so marks alone do not show the depth."""
    level, seen = [value], set()
    for _ in range(MAX_PICKLE_NESTING + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, _CONTAINERS) and id(item) not in seen:
                seen.add(id(item))
                if isinstance(item, Call):
                    below += (item.arguments, item.state)
                else:
                    below += item.values() if isinstance(item, dict) else item
        if not (level := below):
            return
    raise LimitError("the pickle's nesting", MAX_PICKLE_NESTING, "levels")


def _set_items(target: object, items: list[Any]) -> None:
    if isinstance(target, Call) and target.state is None:
        target.state = {}
    mapping = fields_of(target)
    for key, value in zip(items[::2], items[1::2], strict=True):
        # Hashing a deeply nested tuple would overflow the C stack.
        mapping[key if isinstance(key, str | int | Call) else Call("")] = value


class _BoundedStream:
    """Keeps a length in the pickle from being allocated before it is known to be there."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream = stream
        self._left = size - stream.tell()
        self._allowed = MAX_PICKLE_BYTES

    def read(self, count: int) -> bytes:
        if count > self._left:
            raise truncated("the pickle breaks off")
        if count > self._allowed:
            raise LimitError("the pickle", MAX_PICKLE_BYTES)
        self._left -= count
        self._allowed -= count
        return self._stream.read(count)

    def readline(self) -> bytes:
        line = self._stream.readline(max(0, min(self._left, self._allowed)))
        self._left -= len(line)
        self._allowed -= len(line)
        return line

    def counted(self, width: int, encoding: str | None) -> bytes | str | Blob:
        count = int.from_bytes(self.read(width), "little")
        if count <= _LONGEST_HELD or count > self._left:
            data = self.read(count)
            return data.decode(encoding, "surrogatepass") if encoding else data
        self._left -= count
        return Blob(self._stream.seek(count, io.SEEK_CUR) - count, count, encoding)

    def line(self, quotes: int, encoding: str) -> str | Blob:
        start, count, data = self._stream.tell(), 0, b""
        while not data.endswith(b"\n"):
            if not (data := self._stream.readline(max(0, min(self._left, MIB)))):
                raise truncated("the pickle breaks off")
            self._left, count = self._left - len(data), count + len(data)
        if count > _LONGEST_HELD:
            return Blob(start + quotes, count - 1 - 2 * quotes, encoding)
        self._allowed -= count
        return data[quotes : -1 - quotes].decode(encoding)


def _opcodes(stream: IO[bytes], size: int) -> Iterator[tuple[str, Any]]:
    bounded, opcodes, name = _BoundedStream(stream, size), _opcode_table(), ""
    while name != "STOP":
        name, read_argument = opcodes[bounded.read(1)]
        if name in _COUNTED:
            yield name, bounded.counted(*_COUNTED[name])
        elif name in _LINES:
            yield name, bounded.line(*_LINES[name])
        else:
            yield name, read_argument and read_argument(bounded)


@cache
def _opcode_table() -> dict[bytes, tuple[str, Any]]:
    from pickletools import opcodes

    return {op.code.encode("latin-1"): (op.name, op.arg and op.arg.reader) for op in opcodes}
