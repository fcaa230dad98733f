"""pip: keras. A small classifier's `fit` and `predict`."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

RATE = 1.2  # EDIT -> RATE = 1.4

keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(256, 16)).astype("float32")
layers = keras.layers
model = keras.Sequential(
    [
        keras.Input((16,)),
        layers.Dense(32, "relu"),
        layers.Dropout(RATE / 10),
        layers.BatchNormalization(),
        layers.Dense(2),
    ]
)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile("adam", loss, metrics=["accuracy"])
history = model.fit(x, (x[:, 0] > 0).astype(int), batch_size=32, epochs=3, verbose=0)
print(history.history, model.predict(x[:2], verbose=0).tolist())
