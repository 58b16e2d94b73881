"""How `diff` shows two saves."""

from typing import Any

from ckptflow.cli.output.tables import Column, print_fitted
from ckptflow.cli.output.terminal import styled
from ckptflow.commands.diff import Difference, Side
from ckptflow.model.tensors import Change, Figures
from ckptflow.text import count, figure, printable, some

_SHOWN = 20


def as_json(found: Difference) -> dict[str, Any]:
    def side(of: Side) -> dict[str, Any]:
        row = of.save[0]
        return {"run": of.run, "name": row.name, "version": row.id, "step": row.step}

    def figures(of: Figures | None) -> dict[str, Any] | None:
        return of and {
            key: getattr(of, key) for key in ("elements", "norm", "max_abs", "nonfinite")
        }

    tensors = [
        {key: getattr(each.figures, key) for key in ("tensor", "layer", "kind")}
        | {"a": figures(each.before), "b": figures(each.after), "norm_change": each.of_norm}
        for each in found.tensors
    ]
    return {
        "a": side(found.a),
        "b": side(found.b),
        "tensors": tensors,
        "same_tensors": found.same,
        "metrics": [{"metric": name, "a": a, "b": b} for name, (a, b) in found.metrics.items()],
        "files": [{"path": path, "change": change} for path, change in found.files.items()],
    }


def print_difference(found: Difference, everything: bool) -> None:
    a, b = (f"{side.save[0].name} of {side.run}" for side in (found.a, found.b))
    print(styled(f"From {a} to {b}", "title"))
    for name, side in ((a, found.a), (b, found.b)):
        if why := side.why_no_figures:
            print(printable(f"No tensor's figures are known for {name}: {why}."))
    if found.tensors or found.same:
        differ = (
            f"{count(len(found.tensors), 'tensor')} changed"
            if found.tensors
            else "No tensor changed"
        )
        print(f"{differ}, and {found.same:,} did not." if found.tensors else f"{differ}.")
    if shown := found.tensors if everything else found.tensors[:_SHOWN]:
        _print_tensors(shown)
    if len(shown) < len(found.tensors):
        print(f"And {len(found.tensors) - len(shown):,} more, which --all lists.")
    for name, (old, new) in found.metrics.items():
        print(printable(f"{name}: {figure(old)} to {figure(new)}"))
    for change in ("changed", "added", "removed"):
        if paths := [path for path, own in found.files.items() if own == change]:
            print(printable(f"Files {change}: {some(paths, len(paths) if everything else 8)}"))


def _print_tensors(rows: list[Change]) -> None:
    def both(key: str) -> list[str]:
        return [" to ".join(figure(each and getattr(each, key)) for each in row) for row in rows]

    table = [
        Column("Tensor", [printable(row.figures.tensor) for row in rows], right=False),
        Column("Norm", both("norm")),
        Column("Change", list(map(_change, rows))),
        Column("Largest value", both("max_abs"), spare=1),
    ]
    print_fitted(table, list(map(_note, rows)))


def _change(row: Change) -> str:
    if not (row.before and row.after and row.before.norm):
        return "-"
    factor = row.after.norm / row.before.norm
    return f"x{factor:.3g}" if factor >= 2 else f"{100 * (factor - 1):+.3g}%"


def _note(row: Change) -> str:
    before, after = row
    if not (before and after):
        return "only in the first" if before else "only in the second"
    notes = [f"{before.nonfinite:,} to {after.nonfinite:,} NaN or infinite"] * bool(
        row.of_nonfinite
    )
    notes += [f"{before.elements:,} to {after.elements:,} elements"] * (
        before.elements != after.elements
    )
    return ", ".join(notes)
