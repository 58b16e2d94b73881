"""Trains a tiny model: train.py FRAMEWORK FOLDER LAST_STEP [CHECKPOINT] [--diverge-at STEP].

`--diverge-at` gives one step of the Hugging Face Trainer an infinite learning rate, so that
the weights of every save from that step on are NaN.

The last line printed is JSON: the first step that was trained, and the sum of the final weights.
"""

import argparse
import json

import toys


def huggingface(folder, last_step, checkpoint, diverge_at=None):
    from transformers import Trainer, TrainerCallback
    from transformers import TrainingArguments as Arguments

    model, data = toys.language_model()
    steps = []

    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **kwargs):
            for group in optimizer.param_groups if state.global_step + 1 == diverge_at else ():
                group["lr"] = float("inf")

        def on_step_end(self, args, state, control, **kwargs):
            steps.append(state.global_step)
            control.should_training_stop = state.global_step >= last_step

    arguments = Arguments(
        folder,
        max_steps=12,
        save_steps=2,
        per_device_train_batch_size=4,
        use_cpu=True,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Watch()])
    trainer.train(resume_from_checkpoint=checkpoint)
    return steps[0], sum(float(weight.detach().sum()) for weight in model.parameters())


def lightning(folder, last_step, checkpoint):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    model, data = toys.lightning_model()
    saving = ModelCheckpoint(folder, save_top_k=-1, save_last=True)
    trainer = lightning.Trainer(
        max_epochs=last_step // 2, callbacks=[saving], logger=False, enable_progress_bar=False
    )
    trainer.fit(model, data, ckpt_path=checkpoint)
    return model.steps[0], sum(float(weight.detach().sum()) for weight in model.parameters())


def tensorflow(folder, last_step, checkpoint):
    """Resumes by the state file alone, as a CheckpointManager does."""
    import tensorflow as tf

    step, weight, momentum = tf.Variable(0), tf.Variable([1.0, 2.0]), tf.Variable([0.0, 0.0])
    state = tf.train.Checkpoint(step=step, weight=weight, momentum=momentum)
    manager = tf.train.CheckpointManager(state, folder, max_to_keep=3)
    manager.restore_or_initialize()
    first = int(step) + 1
    while int(step) < last_step:
        momentum.assign(0.9 * momentum + 2 * weight)
        weight.assign_sub(0.05 * momentum)
        if int(step.assign_add(1)) % 2 == 0:
            manager.save()
    return first, float(tf.reduce_sum(weight))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("framework", choices=["huggingface", "lightning", "tensorflow"])
    parser.add_argument("folder")
    parser.add_argument("last_step", type=int)
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("--diverge-at", type=int, default=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    print("\n" + json.dumps(globals()[options.pop("framework")](**options)))
