"""One host of a job whose hosts each write a share of every save to a disk of their own."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ckptflow.errors import UsageError

WRITER = "nodes"  # all hosts together are one folder of the run
# A host's number and the number of hosts: torchrun's, then Slurm's, then other launchers'.
_VARIABLES = (
    ("GROUP_RANK", "GROUP_WORLD_SIZE"),
    ("SLURM_NODEID", "SLURM_STEP_NUM_NODES"),
    ("SLURM_NODEID", "SLURM_NNODES"),
    ("SLURM_NODEID", "SLURM_JOB_NUM_NODES"),
    ("PET_NODE_RANK", "PET_NNODES"),
    ("NODE_RANK", "NNODES"),
)


class Node(NamedTuple):
    number: int
    total: int
    launch: str = ""  # equal on all hosts of one launch, where the scheduler tells

    def __str__(self) -> str:
        return f"node {self.number} of {self.total}"

    @property
    def flag(self) -> str:
        """The value for `--node`."""
        return f"{self.number}/{self.total}"


def parse_node(text: str, environment: Mapping[str, str]) -> Node | None:
    """From `I/N` or `auto`. None for a job of one host, whose saves are whole."""
    given = _from_variables(environment) if text == "auto" else text
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", given.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise UsageError(f"--node {given}: write it as I/N with I from 0 to N - 1, or as auto.")
    names = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")
    launch = "/".join(environment.get(name, "") for name in names).strip("/")
    return Node(int(found[1]), int(found[2]), launch) if int(found[2]) > 1 else None


def _from_variables(environment: Mapping[str, str]) -> str:
    values = {name: text for name, text in environment.items() if text.isdecimal()}
    if {"WORLD_SIZE", "LOCAL_WORLD_SIZE"} <= values.keys():
        hosts = int(values["WORLD_SIZE"]) // max(1, int(values["LOCAL_WORLD_SIZE"]))
        values.setdefault("GROUP_WORLD_SIZE", str(hosts))
    for number, total in _VARIABLES:
        if number in values and total in values:
            return f"{values[number]}/{values[total]}"
    raise UsageError(
        "--node auto: neither SLURM_NODEID and SLURM_NNODES nor torchrun's GROUP_RANK and "
        "GROUP_WORLD_SIZE are set. Give --node I/N."
    )
