"""The flags that several commands share."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter, Token

from ckptflow import text
from ckptflow.cli.output.terminal import print_json, progress_meter
from ckptflow.config.loading import load_settings
from ckptflow.errors import UsageError
from ckptflow.model.nodes import Node, parse_node
from ckptflow.settings import Policy, Settings

if TYPE_CHECKING:
    from ckptflow.runs.workspace import Workspace


def _read_by(parse: Callable[[object], float], metavar: str) -> Parameter:
    def convert(_: type, tokens: Sequence[Token]) -> float:
        return parse(tokens[0].value)

    return Parameter(converter=convert, n_tokens=1, metavar=metavar)


Size = Annotated[float | None, _read_by(text.parse_size, "SIZE")]
Duration = Annotated[float | None, _read_by(text.parse_duration, "DURATION")]
Period = Annotated[float | None, _read_by(text.parse_period, "DURATION")]
Share = Annotated[float | None, _read_by(text.parse_share, "SHARE")]
Whole = Annotated[int | None, _read_by(text.parse_whole, "N")]
Globs = Annotated[list[str] | None, Parameter(metavar="GLOB")]
Mode = Annotated[Literal["min", "max"] | None, Parameter(help="Whether low or high is better.")]
Name = Annotated[
    str | None,
    Parameter(help="Name the run (or prefix a tree's runs) and continue that history."),
]
NodeOption = Annotated[
    str | None,
    Parameter(
        metavar="I/N",
        help="This is host I of N, each with a disk of its own; or auto. Needs --name.",
    ),
]
Fresh = Annotated[
    bool, Parameter(help="If nothing can be resumed, start from scratch instead of exiting 3.")
]
WeightsOnly = Annotated[bool, Parameter(help="Go on from a save that holds only weights, too.")]
Rank = Annotated[Whole, Parameter(help="Whose path to print, in a per-rank run.")]
FailOn = Annotated[
    Literal["info", "warning", "error", "never"] | None,
    Parameter(help="Exit 1 if a finding is at least this severe."),
]
Sources = Annotated[
    str, Parameter(help="Run folders, trees, checkpoints, bucket URIs or the config's names.")
]
Folder = Annotated[str, Parameter(help="The folder or bucket URI that the trainer saves into.")]
Run = Annotated[str, Parameter(help="The run's name, as `status` shows it.")]
Save = Annotated[
    str, Parameter(help="RUN@STEP, RUN@NAME or RUN@latest; or a run, with a flag for the save.")
]
Runs = Annotated[str, Parameter(help="A run's name, a tree's name, or a pattern like 'sweep/*'.")]
LeftOut = Annotated[bool, Parameter(help="List what lies in a run's folder and is not archived.")]
Apply = Annotated[bool, Parameter(help="Delete. Without it, only the plan is printed.")]
DataDocs = Annotated[str | None, Parameter(help="Write Great Expectations' Data Docs here.")]
Config = Annotated[str | None, Parameter(help="The config file; else ./ckptflow.toml.")]
Prefix = Annotated[
    str, Parameter(help="Goes before the deployments' names, so that configs can share a server.")
]


def node_of(given: str | None) -> Node | None:
    return None if given is None else parse_node(given, os.environ)


@Parameter(name="*", group="Common options")
@dataclass(frozen=True, kw_only=True)
class Common:
    archive: Annotated[
        str | None,
        Parameter(help="A folder or a bucket's URI; else ./ckptflow-archive."),
    ] = None
    catalog: Annotated[
        str | None,
        Parameter(help="A folder or a bucket's URI; else ARCHIVE/catalog."),
    ] = None
    config: Config = None
    settle: Annotated[
        Duration, Parameter(help="A partial save counts as being written for this long (10m).")
    ] = None
    json: Annotated[bool, Parameter(help="Print one JSON object on standard output.")] = False

    def settings(self, *groups: object, **flags: Any) -> Settings:
        """`groups` are those of the options below whose flags are settings too."""
        flags |= {key: value for group in groups for key, value in vars(group).items()}
        return load_settings(
            self.config, archive=self.archive, catalog=self.catalog, settle=self.settle, **flags
        )

    def workspace(self, *groups: object, **flags: Any) -> "Workspace":
        from ckptflow.runs.workspace import Workspace

        return Workspace(self.settings(*groups, **flags), meter=progress_meter)

    def format(self, given: str | None) -> str:
        if self.json and given not in (None, "json"):
            raise UsageError(f"--json and --format {given} contradict each other. Give one.")
        return "json" if self.json else given or "table"

    def answer(self, as_json: dict[str, Any], *lines: str) -> None:
        """Prints the one or the others."""
        if self.json:
            print_json(as_json)
        else:
            for line in lines:
                print(text.printable(line))


@Parameter(name="*", group="Transfer options")
@dataclass(frozen=True, kw_only=True)
class Transfer:
    jobs: Annotated[Whole, Parameter(help="How many transfers run at once.")] = None
    max_bandwidth: Annotated[
        float | None, _read_by(text.parse_rate, "RATE"), Parameter(help="A limit such as 200MB/s.")
    ] = None


@Parameter(name="*", group="Transfer options")
@dataclass(frozen=True, kw_only=True)
class Storage:
    storage_class: Annotated[
        str | None, Parameter(help="For the data in a bucket, such as STANDARD_IA.")
    ] = None
    compress: Annotated[
        bool | None,
        Parameter(negative="--no-compress", help="Store new saves compressed, without loss."),
    ] = None


@Parameter(name="*", group="Run files")
@dataclass(frozen=True, kw_only=True)
class Files:
    include: Annotated[Globs, Parameter(help="Also archive these, such as '*.log'.")] = None
    exclude: Annotated[Globs, Parameter(help="Leave these out. Never a checkpoint's own.")] = None


@Parameter(name="*", group="Retention rules (whatever any rule keeps, stays)")
@dataclass(frozen=True, kw_only=True)
class Rules:
    keep_last: Annotated[Whole, Parameter(help="The last N of each series.")] = None
    keep_every: Annotated[Whole, Parameter(help="Steps that are multiples of this.")] = None
    keep_within: Annotated[Period, Parameter(help="Saves this near to the newest.")] = None
    keep_best: Annotated[Whole, Parameter(help="The best K by --metric.")] = None
    metric: Annotated[str | None, Parameter(help="The metric for --keep-best.")] = None
    mode: Mode = None
    min_keep: Annotated[Whole, Parameter(help="The newest N always stay (2).")] = None

    def policy(self, configured: Policy | None, **more: float | None) -> Policy:
        try:
            return (configured or Policy()).changed(vars(self) | more)
        except ValueError as error:
            message = re.sub(r"\b(\w+_\w+|metric)\b", r"--\1", str(error)).replace("_", "-")
            raise UsageError(f"{message}.") from None


@Parameter(name="*", group="Which checkpoint")
@dataclass(frozen=True, kw_only=True)
class Which:
    step: Annotated[Whole, Parameter(help="The save at this step.")] = None
    attempt: Annotated[Whole, Parameter(help="With --step; else the newest.")] = None
    checkpoint: Annotated[str | None, Parameter(help="The save of this name.")] = None
    version: Annotated[str | None, Parameter(help="With --checkpoint; else the newest.")] = None
    best: Annotated[str | None, Parameter(help="The best save by this metric.")] = None
    mode: Mode = None
