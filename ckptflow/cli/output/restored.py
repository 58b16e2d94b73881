"""How `restore` and `resume` end."""

from ckptflow.cli.output.terminal import complain, print_json, print_path
from ckptflow.lifecycle.fetch import Restored
from ckptflow.text import human_size, some


def print_restored(restored: Restored, as_json: bool) -> int:
    names = [row.name for row in restored.checkpoints]
    if names:
        size = human_size(sum(row.size or 0 for row in restored.checkpoints))
        complain(f"Restored {some(names, 4)} of {restored.run} ({size}).", "info")
    if as_json:
        print_json({"run": restored.run, "path": restored.path, "restored": names})
    elif restored.path:
        print_path(restored.path)
    return 0
