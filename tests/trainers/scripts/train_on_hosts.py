"""One process of a two-process FSDP job: train_on_hosts.py MODE FOLDER LAST_STEP [CHECKPOINT].

It saves every second step into its own folder. After the word `result` it prints JSON: its first
step, and the sum of the final weights. With KILL_AT it kills its host right after that save.
"""

import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mode, folder, last_step, *checkpoint = sys.argv[1:]
dist.init_process_group(
    "gloo", os.environ["RENDEZVOUS"], rank=int(os.environ["RANK"]), world_size=2
)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)


def state_at(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def restore():
    if mode == "per-rank":
        state = torch.load(checkpoint[0], weights_only=False)
    else:
        dcp.load(state := state_at(0), checkpoint_id=checkpoint[0])
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return state["step"]


def save(step):
    if mode == "per-rank":
        torch.save(state_at(step), f"{folder}/ckpt_step{step}_rank{dist.get_rank()}.pt")
    else:
        path = f"{folder}/step_{step}"
        dcp.save(state_at(step), checkpoint_id=path, use_collectives=mode == "collectives")


os.makedirs(folder, exist_ok=True)
first = (restore() if checkpoint else 0) + 1
for step in range(first, int(last_step) + 1):
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
    (model(batch) - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 2 == 0:
        while step == int(os.environ.get("HOLD_AT", 0)) and not os.path.exists(os.environ["GO"]):
            time.sleep(0.1)
        save(step)
        dist.barrier()
        if step == int(os.environ.get("KILL_AT", 0)):
            os.killpg(0, signal.SIGKILL)
total = sum(float(weight.full_tensor().sum()) for weight in model.parameters())
print("\nresult", json.dumps([first, total]), flush=True)
dist.destroy_process_group()
