"""What a shell or a template should have filled in, and how a location says that it is meant."""

import re

PLACEHOLDER = re.compile(
    r"""
      \$[\w@] \w* | \$\{[^/}]*\}? | \$\(\w+\) | `\w+` | (?<=/)~(?![^/])  # shells, Kubernetes
    | %[A-Za-z_]\w*% | %\(\w+\)                                     # Windows, Python
    | %(?:[A-Za-z]|\d[jJ]|0\d[Aad])(?![A-Za-z0-9])                  # Slurm, systemd, dates
    | (?<![^/_.=-])%[g-zG-Z]                                        # the same, before a word
    | \{\{[^/}]*\}* | \{[^/{}]*\} | <[\w -]+>                       # templates
    """,
    re.VERBOSE,
)


def literal(location: str) -> str:
    """An absolute location, as it has to be given: with `./` before each name that holds one."""
    first, *names = location.split("/")
    return "/".join([first, *(f"./{n}" if PLACEHOLDER.search(f"/{n}") else n for n in names)])
