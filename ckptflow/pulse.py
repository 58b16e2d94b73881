"""How a process shows its parent that it is getting on. Without a listener it does nothing."""

from collections.abc import Callable

_listener: Callable[[bool], None] | None = None


def listen(listener: Callable[[bool], None]) -> None:
    global _listener
    _listener = listener


def beat(*, waiting: bool = False) -> None:
    """`waiting` says that it is alive, but that another process holds it up."""
    if _listener:
        _listener(waiting)
