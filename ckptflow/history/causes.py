"""Which findings have one cause, so that a person is told of it once."""

from collections.abc import Hashable, Sequence

from ckptflow.model.findings import WORST_FIRST, Finding
from ckptflow.model.versions import Version

_FAMILIES = {
    **dict.fromkeys(("missing_file", "truncated", "corrupt", "unreadable"), "damage"),
    **dict.fromkeys(("bad_values", "suspect_values", "loss_spike", "nonfinite_metric"), "health"),
    **dict.fromkeys(("deleted_unarchived", "saves_missed"), "loss"),
}


def worth_telling(
    new: Sequence[Finding], told: Sequence[Finding], versions: Sequence[Version]
) -> list[Finding]:
    """Of each cause the worst new finding, unless one as bad was told already."""
    causes = _causes([*told, *new], versions)
    worst: dict[Hashable, Finding] = {}
    for finding in sorted([*told, *new], key=lambda each: WORST_FIRST[each.severity]):
        worst.setdefault(causes[finding], finding)
    return [finding for finding in new if worst[causes[finding]] is finding]


def _reach(family: str) -> int:
    """How many saves apart two findings of one cause can be."""
    return 3 if family == "loss" else int(family == "health" or family.startswith("expect_"))


def _causes(findings: Sequence[Finding], versions: Sequence[Version]) -> dict[Finding, Hashable]:
    positions = {version.id: index for index, version in enumerate(versions)}
    causes: dict[Finding, Hashable] = {finding: finding.key for finding in findings}
    last: dict[Hashable, tuple[int, Hashable]] = {}
    placed = [(positions[f.version], f) for f in findings if f.version and f.version in positions]
    for position, finding in sorted(placed, key=lambda pair: pair[0]):
        family = _FAMILIES.get(finding.kind, finding.kind)
        line = family, finding.series, finding.origin == "archive"
        if line in last and position - last[line][0] <= _reach(family):
            causes[finding] = last[line][1]
        last[line] = position, causes[finding]
    return causes
