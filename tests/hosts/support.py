"""Hosts with a disk each, and what the trainers leave on them."""

import json
import math
import os
import pickle
import random
import struct
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ckptflow.commands.resume import resume
from ckptflow.model.nodes import parse_node
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings, Timers
from tests.support import LONG_AGO, safetensors, torch_file

_OPTIMIZER = {"state": {0: {"step": 1}}, "param_groups": [{"lr": 0.1}]}


def _state(mark, **more):
    return torch_file({"mark": mark, **more})


def per_rank_files(step, node, nodes, mark):
    return {f"ckpt_step{step}_rank{node}.pt": _state(mark, optimizer=_OPTIMIZER, step=step)}


def per_rank_folder(step, node, nodes, mark):
    return {f"step_{step}/rank{node}.pt": _state(mark, optimizer=_OPTIMIZER, step=step)}


def deepspeed(step, node, nodes, mark):
    tag, zero = f"global_step{step}", {"zero_optimization": {"stage": 2}}
    engine = _state(mark, global_steps=step, dp_world_size=nodes, ds_config=zero)
    own = {f"{tag}/zero_pp_rank_{node}_mp_rank_00_optim_states.pt": _state(mark)}
    return own | (
        {} if node else {f"{tag}/mp_rank_00_model_states.pt": engine, "latest": tag.encode()}
    )


def megatron(step, node, nodes, mark):
    state = _state(
        mark, optimizer=_OPTIMIZER, iteration=step, args={"tensor_model_parallel_size": nodes}
    )
    tracker = {} if node else {"latest_checkpointed_iteration.txt": str(step).encode()}
    return {f"iter_{step:07d}/mp_rank_{node:02d}/model_optim_rng.pt": state} | tracker


def trainer(step, node, nodes, mark):
    """With `save_on_each_node`: the same weights everywhere, and a state file that differs."""
    files = {
        "model.safetensors": safetensors(random.Random(f"{step}{mark}").randbytes(500)),
        "optimizer.pt": _state(mark),
        "scheduler.pt": _state(mark),
        f"rng_state_{node}.pth": _state(mark),
        "trainer_state.json": json.dumps({"global_step": step, "total_flos": node}).encode(),
    }
    return {f"checkpoint-{step}/{name}": data for name, data in files.items()}


def trainer_on_first_node(step, node, nodes, mark):
    files = trainer(step, node, nodes, mark)
    return {path: data for path, data in files.items() if not node or "rng_state" in path}


def own_optimizers(step, node, nodes, mark):
    """Each host has other bytes under one name."""
    own = {f"checkpoint-{step}/optimizer.pt": _state(mark, node=node)}
    return trainer(step, node, nodes, mark) | own


def own_checkpoints(step, node, nodes, mark):
    state = _state(mark, optimizer=_OPTIMIZER, step=step, node=node)
    return {f"step_{step}/checkpoint.pt": state}


def own_files(step, node, nodes, mark):
    return {f"ckpt_{step}.pt": _state(mark, optimizer=_OPTIMIZER, step=step, node=node)}


def one_loose_model(step, node, nodes, mark):
    own = {f"optim_{step}_rank{node}.pt": _state(mark, **_OPTIMIZER)}
    return own | ({} if node else {f"model_{step}.pt": _state(mark, model={})})


def with_floats(step, node, nodes, mark):
    """The last host's weights are NaN if `mark` says so."""
    value = math.nan if "nan" in str(mark) and node == nodes - 1 else 1 + step / 100
    data = struct.pack("<64f", *[value] * 64)
    header = json.dumps({"w.weight": {"dtype": "F32", "shape": [8, 8], "data_offsets": [0, 256]}})
    weights = struct.pack("<Q", len(header)) + header.encode() + data
    return {
        f"step_{step}/model_rank{node}.safetensors": weights,
        f"step_{step}/optim_rank{node}.pt": _state(mark, **_OPTIMIZER),
    }


LAYOUTS = [per_rank_files, per_rank_folder, deepspeed, megatron, trainer, trainer_on_first_node]


def _dcp(folder, node, nodes, mark, key):
    piece = _state(mark)
    storage = {
        Index(key, rank): Namespace(relative_path=f"__{rank}_0.distcp", offset=0, length=len(piece))
        for rank in range(nodes)
    }
    index = pickle.dumps(Namespace(state_dict_metadata={key: None}, storage_data=storage))
    return {f"{folder}/__{node}_0.distcp": piece} | ({} if node else {f"{folder}/.metadata": index})


class Index:
    def __init__(self, fqn, rank):
        self.fqn, self.index = fqn, rank


def _in_the_trainer(step, node, nodes, mark):
    files = trainer_on_first_node(step, node, nodes, mark)
    return {p: data for p, data in files.items() if not p.endswith(("tensors", "optimizer.pt"))}


def fsdp_in_the_trainer(step, node, nodes, mark):
    return (
        _in_the_trainer(step, node, nodes, mark)
        | _dcp(f"checkpoint-{step}/pytorch_model_fsdp_0", node, nodes, mark, "model.fc.weight")
        | _dcp(f"checkpoint-{step}/optimizer_0", node, nodes, mark, "optimizer.state")
    )


def deepspeed_in_the_trainer(step, node, nodes, mark):
    files = trainer_on_first_node(step, node, nodes, mark)
    inner = deepspeed(step, node, nodes, mark)
    files.pop(f"checkpoint-{step}/optimizer.pt", None)
    return files | {f"checkpoint-{step}/{path}": data for path, data in inner.items()}


def distributed_megatron(step, node, nodes, mark):
    folder = f"iter_{step:07d}"
    common = {
        f"{folder}/common.pt": _state(mark, iteration=step),
        f"{folder}/metadata.json": b'{"sharded_backend": "torch_dist"}',
        "latest_checkpointed_iteration.txt": str(step).encode(),
    }
    return _dcp(folder, node, nodes, mark, "optimizer.state") | ({} if node else common)


def rank_folders(step, node, nodes, mark):
    return {f"rank_{node}/ckpt_{step}.pt": _state(mark, optimizer=_OPTIMIZER, step=step)}


def rank_folders_within(step, node, nodes, mark):
    return {f"step_{step}/rank_{node}/state.pt": _state(mark, optimizer=_OPTIMIZER, step=step)}


def _one_model(model, optimizer):
    def layout(step, node, nodes, mark):
        own = {optimizer.format(step=step, rank=node): _state(mark, **_OPTIMIZER)}
        return own | ({} if node else {model.format(step=step): _state(mark, model={})})

    return layout


one_model_in_a_folder = _one_model("step_{step}/model_rank0.pt", "step_{step}/optim_rank{rank}.pt")


def with_ranks(layout, *counts):
    """Host `n` runs `counts[n]` ranks."""

    def of_a_host(step, node, nodes, mark):
        ranks = range(sum(counts[:node]), sum(counts[: node + 1]))
        return {p: d for r in ranks for p, d in layout(step, r, sum(counts), mark).items()}

    return of_a_host


class Cluster:
    def __init__(self, archive, layout=per_rank_folder, nodes=2):
        self.archive, self.layout, self.nodes, self.clock = archive, layout, nodes, LONG_AGO
        self.disks = [Path(f"host{node}/out").absolute() for node in range(nodes)]

    def save(self, *steps, on=None, mark="first", after=600, skew=0):
        for step in steps:
            self.clock += after
            for node in range(self.nodes) if on is None else on:
                for name, data in self.layout(step, node, self.nodes, mark).items():
                    path = self.disks[node] / name
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(data)
                    for each in (path, path.parent):
                        os.utime(each, (self.clock + skew * node,) * 2)
        return self

    def __call__(self, node, command, *flags, status=0):
        where = ["--name", "exp", "--node", f"{node}/{self.nodes}"]
        return self.archive(command, self.disks[node], *where, *flags, status=status)

    def on_all(self, command, *flags):
        return [self(node, command, *flags) for node in range(self.nodes)]

    def resume_at_once(self):
        """The names that the hosts are given."""

        def one(node):
            settings = Settings(
                archive=self.archive.location, timers=Timers(quiet=0.05, writer=0.05)
            )
            this = parse_node(f"{node}/{self.nodes}", os.environ)
            return resume(Workspace(settings), str(self.disks[node]), "exp", node=this)

        with ThreadPoolExecutor(self.nodes) as pool:
            return [each.path.name for each in pool.map(one, range(self.nodes))]

    def replace(self, node):
        """Returns the folder of the host that was replaced."""
        old = self.disks[node]
        self.disks[node] = Path(f"{old.parent}-next/out")
        return old

    def steps(self):
        manifests = (self.archive.store.get(key) for key in self.archive.keys("/manifests/"))
        return sorted({json.loads(manifest)["step"] for manifest in manifests})

    def pending(self):
        return {each["step"]: each for each in self.archive("status", "--json").json["pending"]}
