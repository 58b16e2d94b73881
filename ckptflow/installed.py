"""The libraries that the light install for compute nodes leaves out."""

from importlib.util import find_spec
from typing import Literal

from ckptflow.errors import UsageError

Purpose = Literal["suite", "flows", "queries", "charts"]
_LIBRARIES: dict[Purpose, tuple[str, ...]] = {
    "suite": ("great_expectations", "pandas"),
    "flows": ("prefect", "uvicorn"),
    "queries": ("duckdb",),
    "charts": ("matplotlib", "jinja2"),
}


def has_libraries(purpose: Purpose) -> bool:
    return all(map(find_spec, _LIBRARIES[purpose]))


def require_libraries(what: str, *purposes: Purpose) -> None:
    names = (name for purpose in purposes for name in _LIBRARIES[purpose])
    if missing := [name for name in names if not find_spec(name)]:
        raise UsageError(
            f"{what} needs {', '.join(missing)}, which the light install leaves out. "
            "`pip install .` in ckptflow's folder brings everything."
        )
