"""The parameter types that the flows share. Python callers may pass a Path; the UI shows text."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from pydantic.json_schema import SkipJsonSchema

from ckptflow.sources.uris import text_of

# The UI's fields keep the spaces and the newline around a pasted line. A Path stays exact.
Line = Annotated[str, AfterValidator(lambda text: text.strip())]
Location = Line | SkipJsonSchema[Path]
Locations = list[Location] | Location


def offer_first(flow: Callable[..., Any], name: str) -> None:
    """Put a parameter at the top of the UI's form, and leave its position in a call as it is."""
    signature = inspect.signature(flow)
    parameters = dict(signature.parameters)
    on_top = Field(parameters[name].default, json_schema_extra={"position": -1})
    parameters[name] = parameters[name].replace(default=on_top)
    # Prefect makes the form from the flow's signature, and calls the function by its own.
    vars(flow)["__signature__"] = signature.replace(parameters=list(parameters.values()))


def as_list(values: Sequence[str | Path] | str | Path | None) -> list[str]:
    if isinstance(values, str | Path):
        return [text_of(values)]
    return [text_of(value) for value in values or ()]
