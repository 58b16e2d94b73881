"""The one logger. The command line and the flows each give it a handler."""

import logging

from ckptflow.text import printable

log = logging.getLogger("ckptflow")


def speak_up() -> None:
    """For Python callers: what `resume` chose is never silent, unless they set a level here."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_Plain())
        # Once the program has set up logging, its own handlers take over.
        handler.addFilter(lambda _: not logging.getLogger().handlers)
        log.addHandler(handler)


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"ckptflow: {printable(record.getMessage())}"
