"""A tiny language model that learns to count, with the Hugging Face Trainer.

python tiny_lm.py train [--resume_from_checkpoint PATH]   saves into out/
python tiny_lm.py accuracy PATH                           prints how well a save counts
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

TOKENS = 64
SEQUENCES = (torch.arange(TOKENS)[:, None] + torch.arange(8)) % TOKENS


def train(checkpoint: str | None) -> None:
    set_seed(0)
    config = GPT2Config(
        vocab_size=TOKENS, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    arguments = TrainingArguments(
        "out",
        max_steps=50,
        save_steps=10,
        save_total_limit=None,
        learning_rate=5e-3,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    data = [{"input_ids": each, "labels": each} for each in SEQUENCES]
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=checkpoint)


def accuracy(path: str) -> float:
    with torch.no_grad():
        guesses = GPT2LMHeadModel.from_pretrained(path)(SEQUENCES).logits.argmax(-1)
    return round((guesses[:, :-1] == SEQUENCES[:, 1:]).float().mean().item(), 4)


if __name__ == "__main__":
    if sys.argv[1] == "train":
        train(sys.argv[3] if sys.argv[3:] else None)
    else:
        print(accuracy(sys.argv[2]))
