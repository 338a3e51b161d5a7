import numpy as np
import pytest

from tests import tf_devices  # noqa: F401
from tests.jax_devices import emulation_ends  # noqa: F401
from tpuinput._train.jax.backend import JaxStepRunner
from tpuinput._train.tf.backend import TfStepRunner


@pytest.fixture
def taken(monkeypatch):
    """Lists what the steps get: under "trained" and "scored", `(row number, history)` pairs."""
    found = {"trained": [], "scored": []}
    run, take = JaxStepRunner._run, TfStepRunner.take

    def note(training, batch, histories):
        numbers = np.array(batch["dense"])[:, 0].astype(int).tolist()
        pairs = zip(numbers, histories, np.array(batch["mask"]), strict=True)
        found["trained" if training else "scored"] += [pair[:2] for pair in pairs if pair[2]]

    def in_jax(self, step, batch, training, totals):
        ids, weights = map(np.array, batch["features"]["seen"])
        note(
            training,
            batch,
            [row[used > 0].tolist() for row, used in zip(ids, weights, strict=True)],
        )
        return run(self, step, batch, training, totals)

    def in_tensorflow(self, done, count, training, totals):
        if done + count == self.reader.num_steps:
            for batch in self.host_batches(0):
                note(training, batch, batch["features"][0]["seen"].to_list())
        return take(self, done, count, training, totals)

    monkeypatch.setattr(JaxStepRunner, "_run", in_jax)
    monkeypatch.setattr(TfStepRunner, "take", in_tensorflow)
    return found
