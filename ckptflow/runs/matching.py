"""Which runs an argument means: one run's name, a tree's name or a pattern."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from ckptflow.archive.registry import Registry
from ckptflow.errors import UsageError
from ckptflow.text import near_names


def runs_in_tree(name: str, known: Collection[str]) -> list[str]:
    return [run for run in known if run.startswith(f"{name}/")]


def runs_meant(given: str, known: Collection[str], where: str) -> list[str]:
    """Sorted, and never empty. `where` is the archive or catalog that has the `known` runs.

    A name counts before a pattern, so a run or tree with `*` or `[` in its name means itself.
    """
    name = given.rstrip("/")
    if exact := [each for each in (given, name) if each in known]:
        return exact[:1]
    found = runs_in_tree(name, known) or [
        run for run in known if name and (fnmatchcase(run, name) or fnmatchcase(run, f"{name}/*"))
    ]
    if not found:
        raise UsageError(f"{where} has no run {given!r}. {near_names(given, known)}")
    return sorted(found)


def archived_runs_meant(given: str, registry: Registry, archive: str) -> list[str]:
    """Of a former name the error gives the new one, and not a similar run's."""
    try:
        return runs_meant(given, registry.readable, archive)
    except UsageError:
        raise registry.lack_of(given, archive) from None
