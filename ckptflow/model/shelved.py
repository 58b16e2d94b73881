"""A version's files or digests, kept out of memory until they are looked at.

A long history has millions of them, and a command looks at those of a few versions.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")

MANY_FILES = 10_000  # in a whole history; fewer stay in memory
FEW_FILES = 8  # in one version; they take less room than the rest of its row


class Shelved(Generic[T]):
    """Behaves as the tuple that `load` gives, so nothing that is decided depends on it."""

    __slots__ = ("_length", "_load", "size")

    def __init__(self, load: Callable[[], tuple[T, ...]], length: int, size: int | None = None):
        self._load, self._length = load, length
        self.size = size  # of the files together, if that is known

    def as_tuple(self) -> tuple[T, ...]:
        return cast(tuple[T, ...], self)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return iter(self._load())

    def __getitem__(self, index: Any) -> Any:
        return self._load()[index]

    def __add__(self, other: Sequence[T]) -> tuple[T, ...]:
        return (*self, *other)

    def __radd__(self, other: Sequence[T]) -> tuple[T, ...]:
        return (*other, *self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple | Shelved) or len(other) != self._length:
            return False
        return other is self or self._load() == tuple(other)

    def __hash__(self) -> int:
        return hash(self._load())

    def __repr__(self) -> str:
        return repr(self._load())
