"""The last lines of a plan that is too long to take in."""

from collections.abc import Sequence

from ckptflow.cli.output.columns import padded, plan_width
from ckptflow.cli.output.terminal import styled
from ckptflow.pipeline.results import Plan
from ckptflow.text import count, human_size, printable

_LONG = 20  # lines
_RUNS_SHOWN = 10


def print_plan_summary(plans: Sequence[Plan]) -> None:
    """The runs that lose the most come first."""
    runs: dict[str, list[Plan]] = {}
    for plan in plans:
        runs.setdefault(plan.run, []).append(plan)
    if len(runs) < 2 and sum(len(plan.decisions) for plan in plans) < _LONG:
        return
    print(styled(f"Summary of {count(len(runs), 'run')}: {_in_short(plans)}", "title"))
    names = sorted(runs, key=lambda run: (-sum(_losses(runs[run])), run))
    shown, rest = names[:_RUNS_SHOWN] if len(runs) > 1 else [], names[_RUNS_SHOWN:]
    width = plan_width(map(printable, shown))
    for run in shown:
        print(f"  {padded(printable(run), width)}  {_in_short(runs[run])}")
    if rest:
        print(f"  and {len(rest):,} more: {_in_short([p for run in rest for p in runs[run]])}")


def _losses(plans: Sequence[Plan]) -> list[int]:
    return [
        plan.size_of(each.version) for plan in plans for each in plan.decisions if not each.keep
    ]


def _in_short(plans: Sequence[Plan]) -> str:
    kept = [each.version.size or 0 for plan in plans for each in plan.decisions if each.keep]
    lost = _losses(plans)
    return (
        f"keep {len(kept):,} ({human_size(sum(kept))}), "
        f"{plans[0].action(keep=False)} {len(lost):,} ({human_size(sum(lost))})"
    )
