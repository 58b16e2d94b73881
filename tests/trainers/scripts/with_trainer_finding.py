"""The Hugging Face Trainer, which finds its own save with `get_last_checkpoint`."""

from with_trainer import main

main(finds_its_save=True)
