"""The parameter types that the flows share. Python callers may pass a Path; the UI shows text."""

import os
from collections.abc import Sequence
from pathlib import Path

from pydantic.json_schema import SkipJsonSchema

Location = str | SkipJsonSchema[Path]
Locations = list[Location] | Location


def as_list(values: Sequence[str | Path] | str | Path | None) -> list[str]:
    if isinstance(values, str | Path):
        return [os.fspath(values)]
    return [os.fspath(value) for value in values or ()]
