"""The `ckptflow` command. Each command imports what it needs when it runs, to start fast."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from inspect import BoundArguments
from itertools import takewhile

from cyclopts import App, CycloptsError, Group, Parameter

from ckptflow.cli.output.terminal import complain, print_json, show_logs
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.installed import Purpose, require_libraries
from ckptflow.text import run_name, without_controls

# By heading in the help, and by module. Each is the function of its name there.
_COMMANDS = {
    ("Keep checkpoints safe", "keeping"): ("exec", "watch", "run", "check", "archive", "verify"),
    ("Get them back", "restoring"): ("latest", "resume", "restore", "rollback", "rebuild"),
    ("Judge them", "judging"): ("score", "reject", "accept", "ack"),
    ("Free space", "freeing"): ("prune", "expire", "slim", "pin", "unpin", "forget"),
    ("See what happened", "viewing"): ("status", "report", "diff", "query", "rename"),
    ("Run unattended", "unattended"): ("init", "doctor", "serve", "deploy", "finish"),
}
_MODULES = {"exec": "exec", "watch": "exec"}
_LIBRARIES: dict[str, tuple[Purpose, ...]] = {
    **dict.fromkeys(("run", "serve", "deploy"), ("flows", "suite")),
    **dict.fromkeys(("status", "query", "diff"), ("queries",)),
    "check": ("suite",),
    "report": ("queries", "charts"),
}


def _version() -> str:
    from importlib.metadata import version

    return version("ckptflow")


def build_app(only: str | None = None) -> App:
    """With `only`, just that command, if there is one of that name."""
    app = App(
        name="ckptflow",
        help="Validate, archive, catalog, prune and restore the checkpoints of training jobs.",
        help_format="plaintext",
        version=_version,
        default_parameter=Parameter(negative=(), show_default=False),
        suppress_keyboard_interrupt=False,
        result_action="return_value",
    )
    entries = [(*where, name) for where, group in _COMMANDS.items() for name in group]
    groups = {title: Group(title, sort_key=number) for number, (title, _) in enumerate(_COMMANDS)}
    wanted = [entry for entry in entries if entry[-1] == only]
    for number, (title, module, name) in enumerate(wanted or entries):
        command = getattr(import_module(f"ckptflow.cli.{_MODULES.get(name, module)}"), name)
        # `restore --version ID` must not print ckptflow's version.
        app.command(command, group=groups[title], sort_key=number, version_flags=())
    if not wanted:
        app.register_install_completion_command(help="Set up completion for bash, zsh or fish.")
    return app


def _spell_run_names(given: BoundArguments) -> None:
    """So that a run can be given as its folder is called, whatever bytes that holds."""
    flags = given.kwargs.keys()  # a `name` that is no flag is a checkpoint's
    for key, value in given.arguments.items():
        if value and (
            key in ("run", "runs", "old", "new", "from_") or (key == "name" and key in flags)
        ):
            is_one = isinstance(value, str)
            given.arguments[key] = run_name(value) if is_one else tuple(map(run_name, value))


def execute(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    show_logs()
    own = list(takewhile(lambda word: word != "--", arguments))  # the rest may be a command
    try:
        app = build_app(name := own[0] if own else None)
        if not {"--help", "-h"} & set(own):
            require_libraries(f"The command `{name}`", *_LIBRARIES.get(name or "", ()))
            if name == "exec":  # or the command's first word would be taken for the folder
                app.parse_args(own, exit_on_error=False, print_error=False)
        command, given, _ = app.parse_args(list(arguments), exit_on_error=False, print_error=False)
        _spell_run_names(given)
        return int(command(*given.args, **given.kwargs) or 0)
    except CycloptsError as error:
        failure: CkptflowError = UsageError(f"{error} See --help.")
    except CkptflowError as error:
        failure = error
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        failure = CkptflowError(f"{error.filename}: {error.strerror}." if error.filename else error)
    except KeyboardInterrupt:
        complain("Interrupted. Nothing is lost; run the command again to finish.")
        return 130
    complain(failure)
    if "--json" in own:
        print_json({"errors": [str(failure)]})
    return failure.exit_status


def main() -> None:
    if sys.getfilesystemencoding() != "utf-8" and not sys.flags.utf8_mode:
        # A name must mean the same in every locale. A variable would reach the user's job too.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if os.getpid() == 1:  # a container's first process would ignore it
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Long histories are millions of objects without cycles, which the collector would keep walking.
    gc.set_threshold(100_000, 50, 100)
    # Or importing numpy starts a thread for each core, which spins for a while beside the training.
    # It stays out of `os.environ`, which is what the user's commands get.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = execute(sys.argv[1:])
    except Exception:
        # Python's own status, 1, would tell a job script that nothing was ever saved.
        print(without_controls(traceback.format_exc()), end="", file=sys.stderr)
        status = 3
    gc.freeze()  # spares a last collection of all that was imported
    sys.exit(status)
