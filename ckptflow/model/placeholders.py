"""What a shell or a template should have filled in, and how a location says that it is meant."""

import re

PLACEHOLDER = re.compile(
    r"""
      \$[A-Za-z_]\w* | \$\{[^/}]*\}? | \$\(\w+\) | `\w+` | (?<=/)~(?![^/])   # shells, Kubernetes
    | %[A-Za-z_]\w*% | %[A-Za-z]\b                                      # Windows, Slurm, systemd
    | \{\{[^/}]*\}* | \{[A-Za-z_]\w*\}                                  # templates
    """,
    re.VERBOSE,
)


def literal(location: str) -> str:
    """An absolute location, as it has to be given: with `./` before each name that holds one."""
    first, *names = location.split("/")
    return "/".join([first, *(f"./{n}" if PLACEHOLDER.search(f"/{n}") else n for n in names)])
