"""ckptflow as a process of its own, and a job that does what its script says."""

import json
import os
import shlex
import sys
from pathlib import Path

from tests.support import PROJECT

# With short waits, and without the suite, which takes seconds to import each time.
_QUICK = """
import os, sys
os.environ["CKPTFLOW_TIMERS"] = '{"quiet": 0.7, "alarm": 1, "review": 0.2, "retry": 0.3}'
os.environ["CKPTFLOW_TIMERS__LONGEST_RETRY"] = "0.3s"
sys.modules["great_expectations"] = None
from ckptflow.cli.main import main
main()
"""
QUICK = [sys.executable, "-c", _QUICK]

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


def path_to_the_command(folder, thorough):
    """A PATH. Unless `thorough`, jobs run without the suite, whose import is most of their cost."""
    installed, programs = Path(sys.executable).parent, folder / "bin"
    if not thorough:
        programs.mkdir()
        (programs / "ckptflow").write_text(
            f"""#!/bin/sh
case $1 in exec|watch) exec {shlex.join(QUICK)} "$@";; esac
exec {shlex.quote(str(installed / "ckptflow"))} "$@"
"""
        )
        (programs / "ckptflow").chmod(0o755)
    return f"{programs}:{installed}:{os.environ['PATH']}"
