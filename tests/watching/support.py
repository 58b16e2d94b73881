"""ckptflow as a process of its own, and a job that does what its script says."""

import json
import os
import sys
from pathlib import Path

from tests.support import PROGRAM as PROGRAM
from tests.support import PROJECT

_PRELUDE = f"""
import json, os, signal, sys, time
sys.path.insert(0, {str(PROJECT)!r})
from tests.watching.saving import await_file, save
"""


def job(script, *arguments):
    return [sys.executable, "-c", _PRELUDE + script, *arguments]


def stored(archive):
    """The steps that have a manifest, in the order in which they got it."""
    manifests = [json.loads(archive.store.get(key)) for key in archive.keys("/manifests/")]
    return [each["step"] for each in sorted(manifests, key=lambda each: each["archived_at"])]


def path_to_the_command():
    """A PATH on which `ckptflow` is the installed program."""
    return f"{Path(sys.executable).parent}:{os.environ['PATH']}"
