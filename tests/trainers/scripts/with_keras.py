"""Keras, which resumes through BackupAndRestore, and keeps each epoch with ModelCheckpoint."""

import faults
import keras
import numpy as np
import toys


class Faults(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        kernel = self.model.weights[0]
        kernel.assign(kernel * faults.after_step(int(self.model.optimizer.iterations)))


keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((toys.WIDTH,)), keras.layers.Dense(toys.WIDTH)])
model.compile(optimizer="adam", loss="mse")
data = toys.rows(toys.SAVE_EVERY * toys.BATCH)
model.fit(
    data,
    np.ones_like(data),
    batch_size=toys.BATCH,
    epochs=toys.STEPS // toys.SAVE_EVERY,
    shuffle=False,
    verbose=0,
    callbacks=[
        keras.callbacks.BackupAndRestore("out/backup"),
        keras.callbacks.ModelCheckpoint("out/model-{epoch:02d}.keras"),
        Faults(),
    ],
)
faults.finished(model.get_weights())
