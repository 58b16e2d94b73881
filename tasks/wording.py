"""The core's messages name flags. In a flow run, they name the fields of its form instead."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields
from functools import partial

from ckptflow.errors import CkptflowError
from ckptflow.settings import Settings
from ckptflow.tasks.sdk import runtime

# A command stands between backticks, or fills its line from the start or from a colon on.
_COMMAND = r"`[^`\n]*`|(?:^|: ) *ckptflow [a-z]+ .*"
_FLAG = r"(?<![^\s(])--(?P<flag>[a-z]+(?:-[a-z]+)*)(?![\w/=-])"
_SETTINGS = {each.name for each in fields(Settings)}
_has_flags = ContextVar("has_flags", default=False)


@contextmanager
def keeping_flags() -> Iterator[None]:
    """For a flow run that was started with flags, and has no form."""
    token = _has_flags.set(True)
    try:
        yield
    finally:
        _has_flags.reset(token)


def in_fields(text: str, form: Mapping[str, object]) -> str:
    """A flag that is neither a field nor a setting stays, and so does what was typed there."""

    def renamed(found: re.Match[str]) -> str:
        name = (found["flag"] or "").replace("-", "_")
        if name in form:
            return f"`{name}`"
        return f"the setting `{name}`" if name in _SETTINGS else found[0]

    values = [each for v in form.values() for each in (v if isinstance(v, list) else [v])]
    typed = [re.escape(each) for each in map(str, values) if "--" in each]
    return re.sub("|".join([_COMMAND, *typed, _FLAG]), renamed, text, flags=re.MULTILINE)


def wording() -> Callable[[str], str]:
    """That of the current flow run. Any thread may use it."""
    return str if _has_flags.get() else partial(in_fields, form=runtime.flow_run.parameters)


def reword(error: BaseException) -> None:
    """In place, since its class decides on retries, and callers catch it."""
    if isinstance(error, CkptflowError):
        error.args = (wording()(str(error)),)
