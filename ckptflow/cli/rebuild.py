"""`ckptflow rebuild`."""

from ckptflow.cli.options import COMMON, Common


def rebuild(*, common: Common = COMMON) -> int:
    """Recreate the catalog from the archive. Rows that can still be read are kept.

    Example: ckptflow rebuild --archive s3://team-checkpoints/llm
    """
    from ckptflow.cli.output.summary import conclude
    from ckptflow.commands import rebuild as command
    from ckptflow.expectations.stage import validate

    result = command.rebuild(common.workspace(), validate=validate)
    return conclude(result, as_json=common.json, fail_on="never")
