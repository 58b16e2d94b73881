"""Saves of several hosts on the terminal."""

from collections.abc import Sequence

from ckptflow.cli.output.summary import exit_status
from ckptflow.cli.output.terminal import print_json, styled
from ckptflow.commands.nodes import ArchivedPart
from ckptflow.model.command_lines import CommandLines
from ckptflow.model.nodes import Node
from ckptflow.pipeline.pending import Pending
from ckptflow.text import human_size, printable, some


def print_archived_part(
    part: ArchivedPart, node: Node, as_json: bool, commands: CommandLines
) -> int:
    sent, size = part.sent, sum(part.sent.stored.values())
    if as_json:
        run = {"run": sent.run, "uploaded": list(sent.stored), "uploaded_bytes": size}
        pending = [each.summary() for each in part.pending]
        errors = list(map(str, part.errors))
        print_json(
            {"runs": [run | {"completed": sent.completed}], "pending": pending, "errors": errors}
        )
        return exit_status(part.errors)
    words = [
        f"stored {some(sent.stored, 4)} ({human_size(size)})" if sent.stored else "nothing new"
    ]
    words += [f"now whole: {some(sent.completed, 4)}"] if sent.completed else []
    print(f"{styled(sent.run, 'title')}, {node}: {printable('; '.join(words))}")
    for unit, reason in sent.unsent.items():
        print(f"  {printable(f'{unit} was not stored: {reason}')}")
    print_pending(part.pending, commands)
    return exit_status(part.errors)


def print_pending(pending: Sequence[Pending], commands: CommandLines) -> None:
    for each in pending:
        print(f"  {printable(f'{each.slot.run}: {each}')}")
    for run, each in {each.slot.run: each for each in pending if each.folder}.items():
        node = Node(next(iter(each.awaited), 0), each.slot.nodes)
        send = commands.line("archive", each.folder, name=run, node=node.flag)
        print(f"  If no job is sending it, on {node} and with that host's folder: {send}")
    for run in dict.fromkeys(each.slot.run for each in pending if each.is_hopeless):
        print(f"  To clear such parts: {commands.line('expire', run, apply=True)}")
