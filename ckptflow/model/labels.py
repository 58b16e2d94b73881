"""What people and their scripts have said of saves since: scores and names."""

from collections.abc import Iterable
from typing import NamedTuple

from ckptflow.model.checkpoints import Mode
from ckptflow.text import is_printable

LATEST = "latest"
PATIENCE = 7 * 86400.0  # seconds for which a save awaits its score
_LONGEST_METRIC = 200


class Score(NamedTuple):
    metric: str
    value: float
    mode: Mode | None = None
    is_logged: bool = False  # by `metrics_from`, which replaces no other value


def is_a_metrics_name(name: str) -> bool:
    return bool(name.strip()) and is_printable(name) and not name[_LONGEST_METRIC:]


class Naming(NamedTuple):
    """A name was given to a save or, without versions, taken off."""

    name: str
    versions: tuple[str, ...]
    at: float
    user: str | None = None
    host: str | None = None


def names_in_force(namings: Iterable[Naming]) -> dict[str, tuple[str, ...]]:
    """The versions that bear each. `namings` are oldest first."""
    last = {each.name: each.versions for each in namings}
    return {name: versions for name, versions in last.items() if versions}
