"""`ckptflow init`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import Config


def init(
    *,
    archive: Annotated[str | None, Parameter(help="A folder or s3://bucket/prefix.")] = None,
    source: Annotated[str | None, Parameter(help="A folder or a pattern to watch.")] = None,
    config: Config = None,
) -> int:
    """Write a commented config file. An existing one is never overwritten.

    Example: ckptflow init --archive s3://team-checkpoints/llm --source '/scratch/runs/*'
    """
    from ckptflow.cli.output.terminal import complain
    from ckptflow.config.loading import CONFIG_NAME, named_config
    from ckptflow.deployments.starter import write_starter
    from ckptflow.model.command_lines import WITHOUT_AN_ARCHIVE
    from ckptflow.sources.uris import local_path
    from ckptflow.stores.mounts import require_mounted

    path = local_path(named_config(config) or CONFIG_NAME, "config", is_target=True)
    require_mounted(path)
    write_starter(path, archive, source)
    serve = WITHOUT_AN_ARCHIVE.hint("serve", config=path)
    complain(f"Wrote {path}. Check its archive and its sources, then run {serve}.", "info")
    return 0
