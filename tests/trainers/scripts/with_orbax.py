"""JAX with Orbax's CheckpointManager, which saves in the background and finds its latest step."""

import os

import faults
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import toys


@jax.jit
def train_step(state, batch):
    gradient = jax.grad(lambda weight: jnp.mean((batch @ weight - 1) ** 2))(state["params"])
    mean, square = 0.9 * state["opt_state"] + 0.1 * jnp.stack([gradient, gradient**2])
    params = state["params"] - 0.01 * mean / (jnp.sqrt(square) + 1e-8)
    return {"params": params, "opt_state": jnp.stack([mean, square])}


state = {
    "params": jnp.asarray(toys.rows(toys.WIDTH)),
    "opt_state": jnp.zeros((2, toys.WIDTH, toys.WIDTH)),
}
options = ocp.CheckpointManagerOptions(save_interval_steps=toys.SAVE_EVERY, max_to_keep=2)
with ocp.CheckpointManager(os.path.abspath("out"), options=options) as manager:
    done = manager.latest_step()
    if done is not None:
        state = manager.restore(done, args=ocp.args.StandardRestore(state))
    for step in range((done or 0) + 1, toys.STEPS + 1):
        state = train_step(state, toys.rows(toys.BATCH, seed=step))
        state["params"] *= faults.after_step(step)
        manager.save(step, args=ocp.args.StandardSave(state))
faults.finished([np.asarray(state["params"])])
