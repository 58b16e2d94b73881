"""As value_cases.py, for the frameworks on JAX: tree_cases.py orbax|flax|keras FOLDER."""

import json
import os
import pickle
import socket
import subprocess
import sys
from itertools import product
from pathlib import Path

os.environ |= {"KERAS_BACKEND": "jax", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from value_cases import INF, NAN, STEPS, facts_of

FACTORS = {"good": 1, "bad-nan": NAN, "bad-inf": INF}
NOT_IN_ORBAX = ("float8_e4m3",)


def facts_of_tree(tree, prefix=""):
    return {
        prefix + jax.tree_util.keystr(path, simple=True, separator="."): facts_of(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }


def every_type(but=()):
    random, tree = np.random.default_rng(0), {}
    for name in ("float32", "bfloat16", "float16"):
        tree[name] = {
            "kernel": jnp.asarray(random.normal(size=(600, 804)), name),
            "bias": jnp.asarray([NAN, INF, -INF, 6e4], name),
            "zeros": jnp.zeros((40, 8), name),
        }
    for name in (
        name for name in dir(ml_dtypes) if name.startswith("float8_") and hasattr(jnp, name)
    ):
        tree[name] = jnp.asarray(np.arange(256, dtype="u1").view(getattr(ml_dtypes, name)))
    tree = {name: leaf for name, leaf in tree.items() if name not in but}
    return {"params": tree, "step": jnp.array(3), "scale": jnp.array(2.5)}


def sharded(tree):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")

    def spread(leaf):
        over = jax.NamedSharding(mesh, jax.P("x") if leaf.ndim else jax.P())
        return jax.make_array_from_callback(leaf.shape, over, np.asarray(leaf).__getitem__)

    return jax.tree.map(spread, tree)


def orbax_files(folder):
    import orbax.checkpoint as ocp

    tree, facts = every_type(but=NOT_IN_ORBAX), {}
    for ocdbt, zarr3, is_cut in product((True, False), repeat=3):
        name = f"ocdbt={ocdbt},zarr3={zarr3},cut={is_cut}"
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)
        chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=8192), tree)
        arguments = ocp.args.PyTreeSave(sharded(tree), save_args=chunks if is_cut else None)
        ocp.Checkpointer(handler).save(folder / name / "1", args=arguments)
        facts[name] = facts_of_tree(tree)

    many = {f"layer_{n}": np.full(3, n, "float64") for n in range(300)}
    items = {"state": ocp.args.StandardSave(tree), "more": ocp.args.PyTreeSave(many)}
    with ocp.CheckpointManager(folder / "composite") as manager:
        manager.save(1, args=ocp.args.Composite(**items, meta=ocp.args.JsonSave({"a": 1})))
    facts["composite"] = facts_of_tree(tree, "state.") | facts_of_tree(many, "more.")

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    line = [sys.executable, __file__, "process", folder / "processes/1", address]
    ranks = [subprocess.Popen([*line, str(rank)]) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert (folder / "processes/1/ocdbt.process_1").exists()
    return facts | {"processes": facts_of_tree(tree)}


def one_process(folder, address, rank):
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, sharded(every_type(but=NOT_IN_ORBAX)))


def healthy_extras():
    """What a sound run may hold beside its weights."""
    return {
        "best_loss": jnp.array(INF),
        "best": jnp.full(2, -INF),
        "loss_scale": {"scale": jnp.array(INF)},
        "metrics": {"accuracy": jnp.full(500, NAN)},
        "constants": {"causal": jnp.triu(jnp.full((4, 4), -INF), 1)},
        "rng": jax.random.PRNGKey(0),
    }


def orbax_runs(folder):
    import orbax.checkpoint as ocp

    for name, factor in (FACTORS | {"bad-moment": NAN}).items():
        with ocp.CheckpointManager(folder / name) as manager:
            for step in STEPS:
                weight = jnp.full((4, 4), 1 / step)
                sick = weight.at[0, 0].multiply(factor if step >= 30 else 1)
                weight, moment = (weight, sick) if name == "bad-moment" else (sick, weight)
                state = {"params": {"w": weight}, "opt_state": [{"mu": {"params": {"w": moment}}}]}
                manager.save(step, args=ocp.args.StandardSave(state | healthy_extras()))
    return {"good": 16}


def flax_files(folder):
    from flax import serialization

    tree, facts = every_type(), {}
    files = {"whole/checkpoint_1": serialization.to_bytes(tree)}
    serialization.MAX_CHUNK_SIZE, usual = 100_000, serialization.MAX_CHUNK_SIZE
    files["chunked/model_1.msgpack"] = serialization.to_bytes(tree)
    serialization.MAX_CHUNK_SIZE = usual
    files |= {f"pickle-{n}/checkpoint_1.pkl": pickle.dumps(tree, n) for n in range(6)}
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True)
        (folder / path).write_bytes(data)
        facts[path.partition("/")[0]] = facts_of_tree(tree)
    return facts


def flax_runs(folder):
    import optax
    import orbax.checkpoint as ocp
    from flax import linen, nnx, serialization
    from flax.training import dynamic_scale, train_state

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.BatchNorm(use_running_average=True)(linen.LayerNorm()(linen.Dense(4)(x)))

    class State(train_state.TrainState):
        batch_stats: dict
        scale: dynamic_scale.DynamicScale
        extras: dict

    def to_file(path, data):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def to_orbax(path, state):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, state)

    tx = optax.chain(optax.adamw(0.01), optax.contrib.reduce_on_plateau())
    variables = Net().init(jax.random.key(0), jnp.ones((2, 3)))
    for name, factor in FACTORS.items():
        more = {"scale": dynamic_scale.DynamicScale(), "extras": healthy_extras()}
        state = State.create(apply_fn=None, tx=tx, **variables, **more)
        model = nnx.Sequential(
            nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.LayerNorm(4, rngs=nnx.Rngs(0))
        )
        optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
        for step in STEPS:
            gradients = jax.tree.map(jnp.cos, state.params)
            updates, moments = tx.update(gradients, state.opt_state, state.params, value=INF)
            state = state.replace(
                params=optax.apply_updates(state.params, updates), opt_state=moments
            )
            optimizer.update(model, jax.tree.map(jnp.cos, nnx.state(model, nnx.Param)))
            if step == 30:
                norm = state.params["LayerNorm_0"]
                norm["scale"] = norm["scale"].at[0].multiply(factor)
                model.layers[1].scale[...] *= factor
            to_orbax(folder / f"{name}-orbax/{step}", state)
            parts = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
            to_orbax(folder / f"{name}-nnx/{step}", parts)
            to_file(folder / f"{name}-msgpack/checkpoint_{step}", serialization.to_bytes(state))
            pair = pickle.dumps((state.params, state.opt_state, state.extras))
            to_file(folder / f"{name}-pickle/checkpoint_{step}.pkl", pair)
    return {"good-nnx": 24, **{f"good-{kind}": 32 for kind in ("orbax", "msgpack", "pickle")}}


def keras_model(dtype="float32"):
    import keras

    layers = keras.layers
    stack = [layers.LSTM(40), layers.BatchNormalization(), layers.Dense(4, dtype=dtype)]
    return keras.Sequential([keras.Input((3, 5)), *stack])


def train(model):
    model.train_on_batch(np.random.randn(4, 3, 5), np.ones((4, 4)))


def keras_files(folder):
    facts = {}
    for is_compiled, suffix in product(
        (True, False), ("keras", "weights.h5", "weights.json", "h5")
    ):
        name = f"{'compiled' if is_compiled else 'bare'}-{suffix}"
        model = keras_model("float16" if suffix == "h5" else "bfloat16")
        if is_compiled:
            model.compile("adam", "mse")
            train(model)
        model.weights[-1].assign([NAN, INF, -INF, 3])
        (folder / name).mkdir(parents=True)
        path = str(folder / name / f"model-1.{suffix}")
        if suffix.startswith("weights"):
            model.save_weights(path, max_shard_size=3e-5 if suffix.endswith("json") else None)
        else:
            model.save(path)
        variables = model.weights + (model.optimizer.variables if is_compiled else [])
        facts[name] = list(facts_of_tree([each.numpy() for each in variables]).values())
    return facts


def keras_runs(folder):
    import keras

    class Masked(keras.layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight((4, 4))
            self.causal = self.add_weight(
                (4, 4), keras.initializers.Constant(-INF), trainable=False
            )
            self.lowest = self.add_weight((4,), keras.initializers.Constant(INF), trainable=False)
            self.best = self.add_weight((), keras.initializers.Constant(INF), trainable=False)

        def call(self, x):
            return x @ self.kernel

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.seen = keras_model(), Masked(), keras.metrics.Mean()
            self.drop = keras.layers.Dropout(0.1)

        def call(self, x):
            return self.drop(self.head(self.body(x)))

    kinds = {
        "whole": (keras_model, "keras"),
        "legacy": (keras_model, "h5"),
        "custom": (Subclassed, "weights.h5"),
    }
    for (name, factor), (kind, (build, suffix)) in product(FACTORS.items(), kinds.items()):
        model, run = build(), folder / f"{name}-{kind}"
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
        model.compile(optimizer, "mse", metrics=["mae"])
        run.mkdir(parents=True)
        for step in STEPS:
            train(model)
            if kind == "custom":
                model.seen.update_state(NAN if step >= 20 else 1)
            if step == 30:
                kernel = model.trainable_weights[0]
                kernel.assign(jnp.asarray(kernel.numpy()).at[0, 0].multiply(factor))
            save = model.save_weights if kind == "custom" else model.save
            save(run / f"model-{step}.{suffix}")
    count = sum(int(np.prod(each.shape)) for each in keras_model().trainable_weights)
    return {"good-whole": count, "good-legacy": count, "good-custom": count + 16}


if __name__ == "__main__":
    action, folder = sys.argv[1], Path(sys.argv[2]).absolute()
    if action == "process":
        one_process(folder, *sys.argv[3:])
    else:
        np.random.seed(0)
        os.environ["KERAS_HOME"] = str(folder)
        files, runs = (globals()[f"{action}_{what}"] for what in ("files", "runs"))
        facts = {"tensors": files(folder / "files"), "parameters": runs(folder / "runs")}
        (folder / "facts.json").write_text(json.dumps(facts))
