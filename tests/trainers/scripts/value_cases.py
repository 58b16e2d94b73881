"""The real frameworks' side of test_values.py: value_cases.py torch|tensorflow|load FOLDER.

The first two write saves. Runs in FOLDER/runs are named for their health, and the sick ones fall
ill before their third save. FOLDER/facts.json has what the framework itself says of each
tensor in FOLDER/files.
"""

import json
import sys
import tarfile
from itertools import product
from pathlib import Path

import numpy as np

NAN, INF = float("nan"), float("inf")
STEPS = (10, 20, 30, 40)


def facts_of(array):
    array = np.asarray(array, np.float64)
    squares = float(np.square(array[np.isfinite(array)]).sum())
    return [array.size, int(np.isnan(array).sum()), int(np.isinf(array).sum()), squares]


def torch_files(folder):
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    state = {}
    for name in ("float64", "float32", "bfloat16", "float16"):
        values = torch.randn(700, 801, dtype=getattr(torch, name))
        state[f"{name}.weight"] = values
        state[f"{name}_flawed.weight"] = torch.tensor([NAN, INF, -INF, 6e4, 1e-6]).to(values.dtype)
    for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"):
        every = torch.arange(256, dtype=torch.uint8)
        state[f"{name}.weight"] = every.view(getattr(torch, f"float8_{name}"))
    wide = {name: tensor for name, tensor in state.items() if tensor.element_size() > 1}
    base = torch.randn(600, 900)
    base[0, 0] = base[5, 7] = NAN
    views = {
        "rows": base[10:20],
        "columns": base[:, 3:9],
        "every_third": base[1::3, ::2],
        "transposed": base[100:200].T,
        "diagonal": base.diagonal(),
        "channels_last": torch.randn(4, 3, 5, 5).to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(torch.randn(9)),
        "with_attribute": torch.randn(3),
    }
    views["with_attribute"].note = "pickled through another function"
    for name in ("zip", "legacy", "safetensors", "dcp"):
        (folder / name).mkdir(parents=True)
    torch.save(state | views, folder / "zip/model.pt")
    torch.save(wide | views, folder / "legacy/model.pt", _use_new_zipfile_serialization=False)
    save_file(state, folder / "safetensors/model.safetensors")
    dcp.save(state, checkpoint_id=folder / "dcp/step-1")
    cases = {"zip": state | views, "legacy": wide | views, "safetensors": state, "dcp": state}

    writer = dcp.FileSystemWriter(
        folder / "dcp-safetensors/step-1", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save(state | {"step": 1}, storage_writer=writer)
    cases["dcp-safetensors"] = state

    arrays = {f"numpy_{name}": wide[name].numpy().copy() for name in wide if "bf" not in name}
    for protocol in (2, 4):
        for is_zip in (True, False):
            name = f"numpy-{protocol}-{is_zip}"
            (folder / name).mkdir()
            options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
            torch.save(wide | arrays, folder / name / "model.pt", **options)
            cases[name] = wide | arrays

    inside = {"ckpt": ("zip/model.pt", "model_weights.ckpt"), "dcp": ("dcp/step-1", "weights")}
    for (kind, (path, member)), packing in product(inside.items(), ("", "gz")):
        name = f"nemo-{kind}-{packing}"
        (folder / name).mkdir()
        with tarfile.open(folder / name / "model.nemo", f"w:{packing}") as archive:
            archive.add(folder / path, f"./{member}")
        cases[name] = cases[path.partition("/")[0]]
    return {
        case: {
            name: facts_of(torch.as_tensor(tensor).detach().double())
            for name, tensor in tensors.items()
        }
        for case, tensors in cases.items()
    }


def torch_runs(folder):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch import nn
    from torch.ao.quantization import FakeQuantize
    from torch.distributed.checkpoint.state_dict import get_state_dict

    global Net  # so that it can be pickled whole

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.prompt = nn.Parameter(torch.randn(1, 16))
            self.embed, self.rnn = nn.Embedding(32, 16), nn.GRU(16, 16)
            self.norm, self.head = nn.BatchNorm1d(16), nn.Linear(16, 32)
            self.head.weight = self.embed.weight
            self.idle = FakeQuantize()  # its observer stays at infinity
            self.criterion = nn.CrossEntropyLoss(torch.tensor([INF] + [1.0] * 31))
            self.register_buffer("bias", torch.full((1, 1, 8, 8), -INF).triu(1))
            self.register_buffer("tokens_seen", torch.ones(2))

        def forward(self, tokens):
            self.tokens_seen *= 3
            return self.head(self.norm(self.rnn(self.embed(tokens) + self.prompt)[0]))

    def plain(path, net, optimizer):
        scaler = torch.amp.GradScaler("cpu").state_dict()
        state = {"opt": optimizer.state_dict(), "model": net.state_dict(), "scaler": scaler}
        torch.save(state | {"best": torch.tensor(INF), "losses": torch.full((5,), NAN)}, path)

    def weights(path, net, optimizer):
        torch.save(net.state_dict(), path)

    def pickled(path, net, optimizer):
        torch.save({"model": net, "optimizer": optimizer}, path)

    def distributed(path, net, optimizer):
        state = dict(zip(("model", "optim"), get_state_dict(net, optimizer), strict=True))
        dcp.save({"app": state}, checkpoint_id=path.with_name(f"step-{path.stem[-2:]}"))

    def run(name, save, make=torch.optim.Adam, ail=None, dtype=torch.float32):
        net = Net().to(dtype)
        optimizer = make(net.parameters(), lr=0.01)
        (folder / name).mkdir(parents=True)
        for step in STEPS:
            for tokens in torch.randint(32, (5, 8)):
                optimizer.zero_grad()
                nn.functional.cross_entropy(net(tokens), tokens).backward()
                optimizer.step()
            if ail and step == 30:
                with torch.no_grad():
                    ail(net, optimizer)
            save(folder / name / f"model_step_{step}.pt", net, optimizer)

    def poison(net, optimizer):
        net.rnn.weight_hh_l0[0, 0] = NAN

    def blow_up(net, optimizer):
        for weight in net.parameters():
            weight *= 300

    for save in (plain, weights, pickled, distributed):
        run(f"good-{save.__name__}", save)
        run(f"bad-{save.__name__}-one-nan", save, ail=poison)
        run(f"bad-{save.__name__}-blown-up", save, ail=blow_up)
    for make in (torch.optim.SGD, torch.optim.Adafactor, torch.optim.RMSprop, torch.optim.NAdam):
        run(f"good-{make.__name__}", plain, make)
        run(f"bad-{make.__name__}", plain, make, poison)
    run("good-bfloat16", plain, dtype=torch.bfloat16)
    run("bad-bfloat16", plain, ail=poison, dtype=torch.bfloat16)
    run("bad-odd-name", plain, ail=lambda net, _: net.prompt.fill_(INF))
    run("bad-moment", plain, ail=lambda net, o: o.state[net.prompt]["exp_avg"].fill_(NAN))
    run("suspect-statistics", plain, ail=lambda net, _: net.norm.running_var.fill_(NAN))
    count = sum(weight.numel() for weight in Net().parameters())
    return dict.fromkeys(("good-plain", "good-pickled", "good-distributed"), count)


def tensorflow_files(folder):
    import tensorflow as tf

    state = {"odd": tf.Variable(tf.ones(3, tf.int8))}  # nothing after it is aligned
    for name in ("float64", "float32", "bfloat16", "float16"):
        state[name] = tf.Variable(tf.cast(tf.random.normal((700, 801)), name))
        state[f"{name}_flawed"] = tf.Variable(tf.cast([NAN, INF, -INF, 6e4], name))
    options = {
        "bundle": None,
        "sliced": tf.train.CheckpointOptions(
            experimental_sharding_callback=tf.train.experimental.MaxShardSizePolicy(1_500_000)
        ),
    }
    for case, option in options.items():
        tf.train.Checkpoint(**state).save(f"{folder}/{case}/ckpt", option)
    del state["odd"]
    facts = {name: facts_of(tf.cast(value, tf.float64)) for name, value in state.items()}
    return dict.fromkeys(options, facts)


def tensorflow_runs(folder):
    import keras
    import tensorflow as tf

    layers = keras.layers
    for name, factor in (("good-keras", 1), ("bad-keras-nan", NAN), ("bad-keras-blown-up", 1e4)):
        stack = [keras.Input((8,)), layers.Dense(16), layers.BatchNormalization(), layers.Dense(1)]
        model = keras.Sequential(stack)
        model.compile("adam", "mse", run_eagerly=True)
        state = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        manager = tf.train.CheckpointManager(state, folder / name, max_to_keep=None)
        for step in STEPS:
            model.train_on_batch(np.random.randn(4, 8), np.ones(4))
            if step == 30:
                stack[1].kernel.assign(stack[1].kernel * factor)
            manager.save(step)
    return {"good-keras": sum(int(np.prod(weight.shape)) for weight in model.trainable_weights)}


def load(folder):
    """The facts of every floating-point tensor of the weights and the optimizer in a folder."""
    if indexes := list(folder.glob("*.index")):
        import tensorflow as tf

        reader = tf.train.load_checkpoint(str(indexes[0].with_suffix("")))
        types = reader.get_variable_to_dtype_map()
        return [facts_of(reader.get_tensor(name)) for name in types if types[name].is_floating]

    import torch
    from safetensors.torch import load_file
    from torch.utils._pytree import tree_leaves

    pickles = [*folder.rglob("optimizer.pt"), *folder.rglob("*.ckpt")]
    states = [torch.load(path, weights_only=False) for path in pickles]
    leaves = tree_leaves([*states, *map(load_file, folder.rglob("*.safetensors"))])
    return [facts_of(leaf) for leaf in leaves if torch.is_tensor(leaf) and leaf.is_floating_point()]


def write(framework, folder):
    if framework == "torch":
        import torch

        torch.manual_seed(0)
        files, runs = torch_files, torch_runs
    else:
        import keras

        keras.utils.set_random_seed(0)
        files, runs = tensorflow_files, tensorflow_runs
    facts = {"tensors": files(folder / "files"), "parameters": runs(folder / "runs")}
    (folder / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    action, folder = sys.argv[1], Path(sys.argv[2])
    if action == "load":
        print("\n" + json.dumps(load(folder)))
    else:
        write(action, folder)
