"""The Hugging Face Trainer, which resumes only from the save that it is given."""

import os

import faults
import toys
from transformers import HfArgumentParser, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Faults(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        next(model.parameters()).data.mul_(faults.after_step(state.global_step))


def main(finds_its_save):
    parser = HfArgumentParser(TrainingArguments)
    parser.set_defaults(
        max_steps=toys.STEPS,
        save_steps=toys.SAVE_EVERY,
        save_total_limit=2,
        per_device_train_batch_size=toys.BATCH,
        use_cpu=True,
        disable_tqdm=True,
    )
    [arguments] = parser.parse_args_into_dataclasses()
    checkpoint = arguments.resume_from_checkpoint
    if finds_its_save and os.path.isdir(arguments.output_dir):
        checkpoint = get_last_checkpoint(arguments.output_dir)

    model, data = toys.language_model()
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Faults()])
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    faults.finished(toys.weights_of(model))


if __name__ == "__main__":
    main(finds_its_save=False)
