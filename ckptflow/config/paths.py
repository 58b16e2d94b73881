"""Paths as a config file or a flag gives them."""

import os
from pathlib import Path


def resolve_location(location: str, base: Path) -> str:
    """A path made absolute against `base`; a URL as it is."""
    if "://" in location or not location:
        return location
    return os.path.abspath(base / os.path.expanduser(location))
