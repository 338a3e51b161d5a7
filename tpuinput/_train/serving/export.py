"""--export: the tables in the order of their ids, and the model above them."""

import json
import os
import urllib.parse

import numpy as np

from tpuinput import SpecError
from tpuinput._console import tell
from tpuinput._plan.plan import view_of
from tpuinput._train.backend import TrainedModel
from tpuinput._train.serving import drafts

FORMAT_VERSION = 1
TABLES = "tables"


def check(target: str, model_dir: str | None) -> None:
    """Refuses a folder that cannot be written, or that holds something."""
    if os.path.exists(target) and (not os.path.isdir(target) or os.listdir(target)):
        raise SpecError(f'"{target}" exists. Give --export a new folder, or an empty one.')
    if model_dir and os.path.realpath(target) == os.path.realpath(model_dir):
        raise SpecError("Give --export another folder than --model_dir.")
    drafts.check_writable(target)


def write(trained: TrainedModel, target: str) -> None:
    """Writes the folder, whole or not at all."""
    job, step, tables = trained.job, trained.found.record.step, {}
    with drafts.draft_of(target) as folder:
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
        (folder / "export.json").write_text(json.dumps(about, indent=2) + "\n")
    tell(f"exported step {step} to {target}")
