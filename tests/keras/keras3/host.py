"""One of two processes of an emulated v5p-8. It writes what it found to its own folder."""

import sys
from pathlib import Path

import jax
import numpy as np

from tests.keras.workers import set_up

port, index, folder, out = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
set_up("v5p-8")

from tests.keras.conformance import models  # noqa: E402
from tpuinput.jax import feed  # noqa: E402

case = models.Case(Path(folder), "subclassed")
batches = feed(case.folder / "job.toml", case.folder / "rows.csv", case.plan, shuffle=False)
model = case.model()
model.evaluate(batches, verbose=0)
first = models.weights_of(model)
model.fit(batches, verbose=0)
model.set_weights(model.get_weights())  # As EarlyStopping does.
model.save(Path(out, f"{index}.keras"))
model.load_weights(Path(out, f"{index}.keras"))
found = model.evaluate(batches, verbose=0, return_dict=True)
np.savez(Path(out, f"{index}.npz"), scores=model.predict(batches, verbose=0), **found, **first)
