"""--export: the tables in the order of their ids, and the model above them."""

import json
import urllib.parse

import numpy as np

from tpuinput import SpecError
from tpuinput._console import tell
from tpuinput._plan.plan import view_of
from tpuinput._storage import drafts
from tpuinput._storage.places import Place, shown
from tpuinput._train.backend import TrainedModel

FORMAT_VERSION = 1
TABLES = "tables"
_ABOUT = "export.json"


def check(target: str, model_dir: str | None) -> None:
    """Refuses a folder that cannot be written, or that holds something."""
    place = Place.of(target)
    if model_dir and place.real == Place.of(model_dir).real:
        raise SpecError("Give --export another folder than --model_dir.")
    drafts.check_new_folder(place, _ABOUT, "Give --export a new folder, or an empty one")


def write(trained: TrainedModel, target: str) -> None:
    """Writes the folder, whole or not at all."""
    job, step, tables = trained.job, trained.found.record.step, {}
    with drafts.staged_folder(Place.of(target), _ABOUT) as folder:
        (folder / TABLES).mkdir(parents=True)
        for table in view_of(job.plan).tables.values():
            stem = f"{TABLES}/{urllib.parse.quote(table.name, safe='')}"
            np.save(folder / f"{stem}.npy", trained.table(table.name))
            entry: dict[str, str | int] = {"rows": f"{stem}.npy", "combiner": table.combiner}
            if words := job.origin.vocabularies.get(table.name):
                (folder / f"{stem}.txt").write_bytes(words.lines())
                entry |= {"vocabulary": f"{stem}.txt", "oov_buckets": words.oov_buckets}
            tables[table.name] = entry
        about = {
            "format_version": FORMAT_VERSION,
            "framework": job.options.framework,
            "step": step,
            "task": job.task,
            "hidden_units": list(job.hidden_units),
            **({"model": job.options.model} if job.options.model else {}),
            "tables": tables,
            **trained.save(folder),
        }
        (folder / _ABOUT).write_text(json.dumps(about, indent=2) + "\n")
    tell(f"exported step {step} to {shown(target)}")
