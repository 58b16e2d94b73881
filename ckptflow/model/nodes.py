"""One host of a job whose hosts each write a share of every save to a disk of their own."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ckptflow.errors import UsageError

WRITER = "nodes"  # all hosts together are one folder of the run
_HOSTS = ("NNODES", "PET_NNODES", "NUM_NODES")
# A host's number, and what may give the number of hosts. The first pair that is set counts.
_VARIABLES = {
    "GROUP_RANK": ("GROUP_WORLD_SIZE",),
    "SLURM_NODEID": ("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "SKYPILOT_NODE_RANK": ("SKYPILOT_NUM_NODES",),
    "PET_NODE_RANK": _HOSTS,
    "NODE_RANK": _HOSTS,
    "JOB_COMPLETION_INDEX": (*_HOSTS, "JOB_COMPLETIONS"),
}
# A process's rank, the number of ranks, and how many of them are on each host.
_RANKS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)
_ON_EACH_HOST = ("NPROC_PER_NODE", "PET_NPROC_PER_NODE", "SKYPILOT_NUM_GPUS_PER_NODE")


class Node(NamedTuple):
    number: int
    total: int
    launch: str = ""  # equal on all hosts of one launch, where the scheduler tells
    is_renumbered: bool = False  # its launcher may give it the ranks of another number

    def __str__(self) -> str:
        return f"node {self.number} of {self.total}"

    @property
    def flag(self) -> str:
        """The value for `--node`."""
        return f"{self.number}/{self.total}"

    def refusal(self, why: str) -> UsageError:
        return UsageError(
            f"{why}, but this rendezvous numbers the hosts anew. In the place of its --rdzv flags, "
            f"give torchrun: --nnodes {self.total} --node_rank {self.number} --master_addr HOST0"
        )


def parse_node(text: str, environment: Mapping[str, str]) -> Node | None:
    """From `I/N` or `auto`. None for a job of one host, whose saves are whole."""
    given = text
    if text == "auto":
        if (pair := _host_in(environment)) is None:
            raise UsageError(
                "--node auto: no launcher has set this host's number and the number of hosts, as "
                "Slurm's SLURM_NODEID and SLURM_NNODES do. Give --node I/N."
            )
        given = "{}/{}".format(*pair)
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", given.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise UsageError(f"--node {given}: write it as I/N with I from 0 to N - 1, or as auto.")
    names = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")
    launch = "/".join(environment.get(name, "") for name in names).strip("/")
    return Node(int(found[1]), int(found[2]), launch) if int(found[2]) > 1 else None


def _numbers(environment: Mapping[str, str]) -> dict[str, int]:
    return {k: int(text) for k, text in environment.items() if re.fullmatch("[0-9]{1,9}", text)}


def _host_in(environment: Mapping[str, str]) -> tuple[int, int] | None:
    values = _numbers(environment)
    for number, totals in _VARIABLES.items():
        if number in values and (total := next(filter(None, map(values.get, totals)), None)):
            return values[number], total
    for rank, ranks, own in (map(values.get, names) for names in _RANKS):
        if ranks and own and (rank is not None or "GROUP_RANK" in values):
            return values.get("GROUP_RANK", (rank or 0) // own), ranks // own
    return None


def hosts_and_ranks(environment: Mapping[str, str]) -> tuple[int, int]:
    """Of the job that this process is in, as far as its launcher says."""
    values = _numbers(environment)
    pairs = [
        (values[all_] // values[own], values[all_])
        for _, all_, own in _RANKS
        if values.get(own) and all_ in values
    ]
    names = [total for totals in _VARIABLES.values() for total in totals]
    hosts = next(filter(None, map(values.get, names)), pairs[0][0] if pairs else 1)
    counts = [values.get(name, 0) * hosts for name in _ON_EACH_HOST]
    counts += [values.get("WORLD_SIZE", 0), values.get("SLURM_NTASKS", 0)]
    return hosts, max(*counts, *(ranks for _, ranks in pairs))
