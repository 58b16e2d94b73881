"""Trainers that no format knows by name: train_others.py TRAINER FOLDER LAST_STEP [CHECKPOINT].

The last line printed is JSON: the first step that was trained, and a figure of the final state.
"""

import json
import sys
from pathlib import Path

import torch
import toys


def lightning(folder, last_step, checkpoint):
    """With its default folders: each start saves into a new lightning_logs/version_N."""
    import lightning

    model, data = toys.lightning_model()
    trainer = lightning.Trainer(
        default_root_dir=folder, max_epochs=last_step // 2, enable_progress_bar=False
    )
    trainer.fit(model, data, ckpt_path=checkpoint)
    return model.steps[0], sum(float(weight.detach().sum()) for weight in model.parameters())


def stable_baselines(folder, last_step, checkpoint):
    """The figure counts what the replay buffer and the normaliser have seen."""
    from stable_baselines3 import DQN
    from stable_baselines3.common.callbacks import CheckpointCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    environment = make_vec_env("CartPole-v1", seed=0)
    if checkpoint:
        part = checkpoint.replace("rl_model_", "rl_model_{}_").replace(".zip", ".pkl")
        environment = VecNormalize.load(part.format("vecnormalize"), environment)
        model = DQN.load(checkpoint, environment)
        model.load_replay_buffer(part.format("replay_buffer"))
    else:
        environment = VecNormalize(environment)
        model = DQN("MlpPolicy", environment, buffer_size=100, learning_starts=1, train_freq=1)
    first, kept = model.num_timesteps + 1, model.replay_buffer.size()
    saving = CheckpointCallback(2, folder, save_replay_buffer=True, save_vecnormalize=True)
    model.learn(last_step - model.num_timesteps, saving, reset_num_timesteps=False)
    # A save comes just before its step is stored, so each restart loses one from the buffer.
    assert kept >= first - 3
    return first, round(environment.ret_rms.count)


def script(folder, last_step, checkpoint):
    """One ckpt.pt that is saved over, and cannot be loaded without the two files beside it."""
    folder = Path(folder)
    if not checkpoint:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"width": 6}))
        (folder / "tokenizer.json").write_text(json.dumps({"a": 0, "b": 1, "c": 2}))
    config, tokens = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("config", "tokenizer")
    )
    model = torch.nn.Embedding(len(tokens), config["width"])
    optimizer, done = torch.optim.Adam(model.parameters(), lr=0.1), 0
    if checkpoint:
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["iter_num"]
    for step in range(done + 1, last_step + 1):
        optimizer.zero_grad()
        model(torch.tensor([tokens[letter] for letter in "abca"])).square().mean().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iter_num": step}
        torch.save(state, folder / "ckpt.pt")
    return done + 1, float(model.weight.detach().sum())


def megatron(folder, last_step, checkpoint):
    """megatron-core's writer and reader on one CPU rank. It resumes by the tracker alone."""
    from megatron.core import dist_checkpointing

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    # The writer asks for a GPU even for tensors that are on none.
    torch.cuda.synchronize = lambda *arguments: None
    torch.cuda.current_device = lambda: "cpu"
    tensors = {"decoder.weight": torch.ones(4), "optimizer.state.exp_avg": torch.zeros(4)}

    def sharded():
        whole = dist_checkpointing.ShardedTensor.from_rank_offsets
        return {key: whole(key, tensor) for key, tensor in tensors.items()}

    tracker, done = Path(folder, "latest_checkpointed_iteration.txt"), 0
    if tracker.exists():
        state = dist_checkpointing.load(sharded(), f"{folder}/iter_{int(tracker.read_text()):07d}")
        tensors, done = {key: state[key] for key in tensors}, state["iteration"]
    for step in range(done + 1, last_step + 1):
        weight, momentum = tensors.values()
        weight.sub_(0.05 * momentum.mul_(0.9).add_(2 * weight))
        if step % 2 == 0:
            path = Path(folder, f"iter_{step:07d}")
            path.mkdir(parents=True)
            dist_checkpointing.save(sharded() | {"iteration": step}, str(path))
            tracker.write_text(str(step))
    return done + 1, float(tensors["decoder.weight"].sum())


if __name__ == "__main__":
    trainer, folder, last_step, *checkpoint = sys.argv[1:]
    torch.manual_seed(0)
    print("\n" + json.dumps(globals()[trainer](folder, int(last_step), *checkpoint or [None])))
