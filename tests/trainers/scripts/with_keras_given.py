"""Keras in one folder: ModelCheckpoint's weights files, of which the script is given one."""

import argparse
import os

import faults
import keras
import numpy as np
import toys

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir")
parser.add_argument("--resume_from_checkpoint")
arguments = parser.parse_args()


class Faults(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        kernel = self.model.weights[0]
        kernel.assign(kernel * faults.after_step(int(self.model.optimizer.iterations)))


keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((toys.WIDTH,)), keras.layers.Dense(toys.WIDTH)])
model.compile(optimizer="adam", loss="mse")
model.optimizer.build(model.trainable_variables)
if arguments.resume_from_checkpoint:
    model.load_weights(arguments.resume_from_checkpoint)
data = toys.rows(toys.SAVE_EVERY * toys.BATCH)
path = os.path.join(arguments.output_dir, "model-{epoch:02d}.weights.h5")
model.fit(
    data,
    np.ones_like(data),
    batch_size=toys.BATCH,
    initial_epoch=int(model.optimizer.iterations) // toys.SAVE_EVERY,
    epochs=toys.STEPS // toys.SAVE_EVERY,
    shuffle=False,
    verbose=0,
    callbacks=[keras.callbacks.ModelCheckpoint(path, save_weights_only=True), Faults()],
)
faults.finished(model.get_weights())
