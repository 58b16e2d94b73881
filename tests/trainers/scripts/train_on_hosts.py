"""One process of a two-process FSDP job: train_on_hosts.py MODE FOLDER LAST_STEP [CHECKPOINT].

It saves every second step into its folder. After the word `result` it prints JSON: the first step
of each of its starts, and a digest of the final weights. FAULT comes in its first start.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mode, folder, last_step, *checkpoint = sys.argv[1:]
rank, place = int(os.environ["RANK"]), os.environ["RENDEZVOUS"]
journal = Path(f"{place}-journal{rank}")
starts = json.loads(journal.read_text()) if journal.exists() else []
fault = None if starts else os.environ.get("FAULT")
dist.init_process_group("gloo", f"file://{place}-{len(starts)}", rank=rank, world_size=2)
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
starts.append((restore() if checkpoint else 0) + 1)
journal.write_text(json.dumps(starts))
for step in range(starts[-1], int(last_step) + 1):
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + rank))
    (model(batch) - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 2:
        continue
    while fault and step == 6 and not os.path.exists(f"{place}-go"):
        time.sleep(0.1)
    if (fault, step, rank) == ("nan", 6, 1):
        next(model.parameters()).detach().to_local().fill_(float("nan"))
    save(step)
    dist.barrier()
    if (fault, step, rank) == ("kill", 6, 1):
        os.killpg(0, signal.SIGKILL)
    if (fault, step) == ("nan", 6):
        time.sleep(300)  # for the steps that a real job would go on with
weights = [weight.full_tensor().tolist() for weight in model.parameters()]
print(
    "\nresult", json.dumps([starts, hashlib.sha256(repr(weights).encode()).hexdigest()]), flush=True
)
dist.barrier()
os._exit(0)  # gloo may abort while Python shuts down
