"""--export: the tables in the order of their ids, the model above them, and its config.

- `export.json`: the format's version, the step, the task, the labels, any --model, and each table's
  files and combiner. In a bucket it arrives last.
- `config.toml`: the features, as a config that names only files in this folder.
- `statistics.json` and `joins/*.arrow`: the statistics, and the used columns of each side table.
- `tables/NAME.npy`: a table, with no stacking or padding.
- `tables/NAME.txt`: its vocabulary, if it has one. Line `i` is row `oov_buckets + i`.
- `saved_model/`, from TensorFlow: the whole model, with its parsing and vocabularies.
- `tower.npz`, from JAX: the variables above the embeddings, by their paths in Flax. Those that are
  not parameters start with their collection, as in `batch_stats/`, or in NNX with `state/`.
- `programs.npz`, from JAX with --model: that model as programs of `jax.export`.
"""

import json
import urllib.parse

import numpy as np

from tpuinput import SpecError
from tpuinput._console import tell
from tpuinput._model.export_folder import FORMAT_VERSION, INDEX_FILE
from tpuinput._plan.plan import view_of
from tpuinput._storage import drafts
from tpuinput._storage.places import Place, shown
from tpuinput._train.backend import TrainedModel
from tpuinput._train.serving.raw_config import CONFIG_FILE, config_files

TABLES = "tables"


def check(target: str, model_dir: str | None) -> None:
    """Refuses a folder that cannot be written, or that holds something."""
    place = Place.of(target)
    if model_dir and place.real == Place.of(model_dir).real:
        raise SpecError("Give --export another folder than --model_dir.")
    drafts.check_new_folder(place, INDEX_FILE, "Give --export a new folder, or an empty one")


def write(trained: TrainedModel, target: str) -> None:
    """Writes the folder, whole or not at all."""
    job, step, tables, vocabularies = trained.job, trained.found.record.step, {}, {}
    model = (job.options.model or "").rpartition("/")[2]  # Its folder is of this machine.
    with drafts.staged_folder(Place.of(target), INDEX_FILE) as folder:
        (folder / TABLES).mkdir(parents=True)
        for table in view_of(job.plan).tables.values():
            stem = f"{TABLES}/{urllib.parse.quote(table.name, safe='')}"
            np.save(folder / f"{stem}.npy", trained.table(table.name))
            entry: dict[str, str | int] = {"rows": f"{stem}.npy", "combiner": table.combiner}
            if values := job.origin.vocabularies.get(table.name):
                vocabularies[table.name] = f"{stem}.txt"
                (folder / f"{stem}.txt").write_bytes(values.lines())
                entry |= {"vocabulary": f"{stem}.txt", "oov_buckets": values.oov_buckets}
                entry["vocabulary_digest"] = values.digest
            tables[table.name] = entry
        for name, content in config_files(job.typed_origin, job.widths, vocabularies).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        about = {
            "format_version": FORMAT_VERSION,
            "framework": job.options.framework,
            "step": step,
            "task": job.task,
            "labels": list(job.config.data.labels),
            "hidden_units": list(job.hidden_units),
            **({"model": model} if model else {}),
            "config": CONFIG_FILE,
            "tables": tables,
            **trained.save(folder),
        }
        (folder / INDEX_FILE).write_text(json.dumps(about, indent=2) + "\n")
    tell(f"exported step {step} to {shown(target)}")
