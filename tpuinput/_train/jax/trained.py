"""`_train.backend.TrainedModel`, in JAX."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import tpuinput.jax
from tpuinput import Config, Topology
from tpuinput._batch.id_batch import Array
from tpuinput._console import tell
from tpuinput._train.jax import devices
from tpuinput._train.jax.checkpoints import JaxCheckpoints
from tpuinput._train.jax.model import JaxRankingModel
from tpuinput._train.job.job import Job
from tpuinput._train.serving.serve import job_to_serve
from tpuinput.jax._serving import programs, rebuilding

TOWER = "tower.npz"
PROGRAMS = "programs.npz"


class JaxTrainedModel:
    def __init__(self, job: Job, folder: str) -> None:
        self._mesh, _ = devices.mesh_of(jax.devices()[:1])
        checkpoints = JaxCheckpoints(folder, self._mesh)
        size = job.plan.global_batch_size
        plan = job.config.plan(topology=Topology(1, 1), global_batch_size=size, stacking=None)
        self.job, self.found = job_to_serve(job, checkpoints.newest(plan))
        self._model = JaxRankingModel(self.job, self._mesh)
        self._weights = checkpoints.state_for(self._model)["weights"]

    def outputs(
        self, config: Config, files: str, history_files: list[str] | None
    ) -> Iterator[tuple[Mapping[str, Any], Array]]:
        call, plan = jax.jit(self._model.outputs), self.job.plan
        options: dict[str, Any] = {"shuffle": False, "history_files": history_files}
        for batch in tpuinput.jax.feed(config, files, plan, self._mesh, **options):
            inputs = {key: batch[key] for key in ("features", "dense", "mask")}
            inputs |= self.job.tower_sizes.history_inputs_in(batch)
            scores, _ = call(self._weights, None, inputs)
            yield batch, np.asarray(scores)

    def table(self, name: str) -> Array:
        return np.asarray(self._weights["tables"][self._model.layout.places[name].array])

    def save(self, folder: Path) -> dict[str, str]:
        """Writes the tower's variables, and for a user's model its programs if JAX can."""
        variables, flag = self._weights["tower"], self.job.options.model
        np.savez(folder / TOWER, **(named := rebuilding.by_name(variables)))
        if not flag:
            return {"tower": TOWER}
        function = rebuilding.serving_function(self._model.tower, variables)
        try:
            by_rows: dict[str, Any] = programs.serialized(function, named, self.job.tower_sizes)
        except Exception as error:  # The export is whole without them.
            tell(
                f"warning: JAX cannot store --model={flag} as a program, so give its code to "
                f"tpuinput.jax.load_model as model=. The cause: {error!s:.500}"
            )
            return {"tower": TOWER}
        np.savez(folder / PROGRAMS, **by_rows)
        return {"tower": TOWER, "programs": PROGRAMS}
