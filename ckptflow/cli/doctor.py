"""`ckptflow doctor`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, Common, Sources

if TYPE_CHECKING:
    from ckptflow.stores.diagnosis import Check

_STYLES = {"ok": "good", "unknown": "info", "warning": "warning", "error": "error"}


def doctor(
    *sources: Sources,
    test_webhook: Annotated[bool, Parameter(help="Post a test message to the webhook.")] = False,
    common: Common = COMMON,
) -> int:
    """Try the archive, the sources, Prefect and the webhook; say what is missing, and the remedy.

    It leaves nothing behind, and exits 3 if a pass could not work.

    Example: ckptflow doctor /scratch/runs --archive s3://team-checkpoints/llm
    """
    from ckptflow.cli.output.terminal import print_json, styled
    from ckptflow.commands.doctor import examine
    from ckptflow.text import count, printable

    rows = []
    for subject, location, checks in examine(
        common.workspace(), sources, _prefect, post=test_webhook
    ):
        rows += [
            {"subject": subject, "location": location, "check": name}
            | {"status": verdict, "message": message}
            for name, verdict, message in checks
        ]
        if not common.json:
            print(styled(f"{subject} {location or ''}".rstrip(), "title"))
            for name, verdict, message in checks:
                status = styled(f"{verdict:7}", _STYLES[verdict])
                print(f"  {status} {name:11}  {printable(message)}", flush=True)
    errors = [row["message"] for row in rows if row["status"] == "error"]
    if common.json:
        print_json({"ok": not errors, "checks": rows, "errors": errors})
    else:
        warnings = count(sum(row["status"] == "warning" for row in rows), "warning")
        can = "cannot" if errors else "can"
        print(f"A pass {can} work: {count(len(errors), 'error')}, {warnings}.")
    return 3 if errors else 0


def _prefect() -> "Iterator[Check]":
    from ckptflow.deployments.diagnosis import diagnose

    return diagnose()
