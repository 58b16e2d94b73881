"""What lies in a run's folder and is not archived."""

from collections.abc import Sequence

from ckptflow.cli.output.terminal import again
from ckptflow.scan.run_files import LeftOut
from ckptflow.text import count, human_size, printable


def print_left_out(entries: Sequence[LeftOut], listed: bool, indent: str = "") -> None:
    if not entries:
        if listed:
            print(f"{indent}Nothing is left out.")
        return
    files, size = sum(e.files or 0 for e in entries), sum(e.size or 0 for e in entries)
    ending = ":" if listed else f". To list them: {again('--left-out')}"
    amount = [count(files, "file"), human_size(size)]
    if uncounted := sum(each.files is None for each in entries):
        amount.append(f"and {count(uncounted, 'whole folder')}")
    print(f"{indent}Left out of the archive: {', '.join(amount)}{ending}")
    for path, why, number, size_of_it in entries if listed else ():
        amount = [count(number, "file")] if number and path.endswith("/") else []
        amount += [human_size(size_of_it)] if size_of_it is not None else []
        print(f"{indent}  {printable(path)} ({', '.join([why, *amount])})")
