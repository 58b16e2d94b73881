"""DDP as in PyTorch's tutorial on torchrun: rank 0 saves over one snapshot, which all load."""

import os

import faults
import torch
import torch.distributed as dist
import toys
from torch.nn.parallel import DistributedDataParallel

SNAPSHOT = "out/snapshot.pt"

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(toys.WIDTH, toys.WIDTH)
optimizer, done = torch.optim.Adam(model.parameters(), lr=0.01), 0
os.makedirs("out", exist_ok=True)
if os.path.exists(SNAPSHOT):
    snapshot = torch.load(SNAPSHOT)
    model.load_state_dict(snapshot["model"])
    optimizer.load_state_dict(snapshot["optimizer"])
    done = snapshot["step"]
parallel = DistributedDataParallel(model)

for step in range(done + 1, toys.STEPS + 1):
    batch = torch.from_numpy(toys.rows(toys.BATCH, seed=[step, dist.get_rank()]))
    optimizer.zero_grad()
    (parallel(batch) - 1).square().mean().backward()
    optimizer.step()
    model.weight.data.mul_(faults.after_step(step))
    if step % toys.SAVE_EVERY == 0 and dist.get_rank() == 0:
        snapshot = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(snapshot, SNAPSHOT)
faults.finished(toys.weights_of(model))
dist.destroy_process_group()
