"""Lightning under Hydra, with the default folders and checkpoint names of both."""

from dataclasses import dataclass

import faults
import hydra
import lightning
import toys
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig


@dataclass
class Config:
    epochs: int = toys.STEPS // toys.SAVE_EVERY
    ckpt_path: str | None = None


class Faults(lightning.Callback):
    def on_train_batch_end(self, trainer, model, *_):
        model.layer.weight.data.mul_(faults.after_step(trainer.global_step))


ConfigStore.instance().store(name="config", node=Config)


@hydra.main(version_base=None, config_name="config")
def main(config):
    model, data = toys.lightning_model()
    trainer = lightning.Trainer(
        default_root_dir=HydraConfig.get().runtime.output_dir,
        max_epochs=config.epochs,
        callbacks=[Faults()],
        enable_progress_bar=False,
    )
    trainer.fit(model, data, ckpt_path=config.ckpt_path)
    faults.finished(toys.weights_of(model))


if __name__ == "__main__":
    main()
