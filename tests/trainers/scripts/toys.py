"""Tiny seeded models and their data. Each framework is imported only when it is asked for."""

import numpy as np

STEPS, SAVE_EVERY = 8, 2
BATCH, WIDTH = 4, 128


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, WIDTH), dtype=np.float32)


def weights_of(module):
    return [weight.detach().numpy() for weight in module.parameters()]


def language_model():
    """With dropout, so that a resumed run needs the random state too."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=2048, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(2048, (64, 8))]
    return GPT2LMHeadModel(config), data


def lightning_model():
    """An epoch has SAVE_EVERY steps. The model's `steps` are those that it has trained."""
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.steps = torch.nn.Linear(WIDTH, WIDTH), []

        def training_step(self, batch, index):
            self.steps.append(self.global_step + 1)
            return (self.layer(batch) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    torch.manual_seed(0)
    return Model(), torch.utils.data.DataLoader(rows(SAVE_EVERY * BATCH), batch_size=BATCH)
