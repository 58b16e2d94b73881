"""The last lines of a plan that is too long to take in."""

from collections.abc import Sequence

from ckptflow.cli.output.terminal import styled
from ckptflow.commands.retention import Plan
from ckptflow.history.retention import Decision
from ckptflow.text import count, human_size, printable

_LONG = 20  # lines
_RUNS_SHOWN = 10


def print_plan_summary(plans: Sequence[Plan]) -> None:
    """The runs that lose the most come first."""
    runs: dict[str, list[Decision]] = {}
    for plan in plans:
        runs.setdefault(plan.run, []).extend(plan.decisions)
    decisions = [each for plan in plans for each in plan.decisions]
    if len(runs) < 2 and len(decisions) < _LONG:
        return
    print(styled(f"Summary of {count(len(runs), 'run')}: {_in_short(decisions)}", "title"))
    names = sorted(runs, key=lambda run: (-_size(runs[run], keep=False), run))
    shown, rest = names[:_RUNS_SHOWN] if len(runs) > 1 else [], names[_RUNS_SHOWN:]
    width = min(max(map(len, shown), default=0), 44)
    for run in shown:
        print(f"  {printable(run):{width}}  {_in_short(runs[run])}")
    if rest:
        print(f"  and {len(rest):,} more: {_in_short([d for run in rest for d in runs[run]])}")


def _size(decisions: Sequence[Decision], *, keep: bool) -> int:
    return sum(each.version.size or 0 for each in decisions if each.keep == keep)


def _in_short(decisions: Sequence[Decision]) -> str:
    kept = sum(each.keep for each in decisions)
    return (
        f"keep {kept:,} ({human_size(_size(decisions, keep=True))}), "
        f"delete {len(decisions) - kept:,} ({human_size(_size(decisions, keep=False))})"
    )
