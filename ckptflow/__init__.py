"""The checkpoint lifecycle pipeline. docs/reference.md lists the public names."""

from importlib import import_module

# The sub-package comes first, or its first import would replace the function of the same name.
import_module("ckptflow.archive")

from ckptflow.api import archive, check, latest, restore, resume, score  # noqa: E402

__all__ = ["archive", "check", "latest", "restore", "resume", "score"]
