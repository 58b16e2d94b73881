"""What the outbox carries."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from ckptflow.catalog.told_notes import Told

FINDING = "ckptflow.finding"  # followed by the kind
RESOLVED = "ckptflow.resolved"  # likewise
DIGEST = "ckptflow.digest"
ARCHIVED = "ckptflow.checkpoint.archived"


class Message(NamedTuple):
    id: UUID  # a pass that repeats a killed one repeats its ids
    event: str
    run: str | None
    payload: Mapping[str, Any]
    marks: frozenset[str] = frozenset()  # what stands for it in the run's note
    notify: bool = False  # it goes to the webhook


class Owed(NamedTuple):
    messages: Sequence[Message]
    notes: Mapping[str, Told]  # by run, as they will be once all messages are delivered


# Yields the messages as the receiver takes them.
Send = Callable[[Owed], Iterator[Sequence[Message]]]
