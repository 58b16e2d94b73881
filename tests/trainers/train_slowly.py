"""The Hugging Face Trainer as a job: it keeps one save, and can meet a fate at one step.

After the word `result` it prints JSON: its first step, and the sum of the final weights.
"""

import argparse
import json
import os
import signal
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir")
parser.add_argument("--resume_from_checkpoint")
options = parser.parse_args()
FATE, PAUSE = os.environ.get("FATE"), float(os.environ.get("PAUSE", 0))
steps, told_to_stop = [], []


class Watch(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        steps.append(state.global_step)
        print("step", state.global_step, flush=True)
        time.sleep(PAUSE)
        if told_to_stop:
            control.should_save = control.should_training_stop = True


class MayBeKilled(Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        if FATE == "killed" and self.state.global_step == 8:  # the weights are written
            os.killpg(0, signal.SIGKILL)
        super()._save_optimizer_and_scheduler(output_dir)


signal.signal(signal.SIGTERM, lambda *_: told_to_stop.append(True))
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
arguments = TrainingArguments(
    options.output_dir,
    max_steps=12,
    save_steps=2,
    save_total_limit=1,
    per_device_train_batch_size=4,
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
trainer = MayBeKilled(model, arguments, train_dataset=data, callbacks=[Watch()])
trainer.train(resume_from_checkpoint=options.resume_from_checkpoint)
total = sum(float(weight.detach().sum()) for weight in model.parameters())
print("\nresult", json.dumps([steps[0], total]), flush=True)
