"""How `restore` and `resume` end."""

from ckptflow.cli.output.terminal import complain, print_json, print_path
from ckptflow.pipeline.fetch import Restored
from ckptflow.text import human_size, some


def say_what_came(restored: Restored) -> None:
    if rows := restored.checkpoints:
        size = human_size(sum(row.size or 0 for row in rows))
        names = some((row.name for row in rows), 4)
        said = f"Restored {names} of {restored.run} ({size})."
        if restored.use:
            is_plain = {row.name for row in rows} == {row.name for row in restored.chosen}
            said += f" {restored.use.advice} {'it' if is_plain else restored.path}."
        complain(said, "info")


def print_restored(restored: Restored, as_json: bool) -> int:
    say_what_came(restored)
    names = [row.name for row in restored.checkpoints]
    if as_json:
        print_json({"run": restored.run, "path": restored.path, "restored": names})
    elif restored.path:
        print_path(restored.path)
    return 0
