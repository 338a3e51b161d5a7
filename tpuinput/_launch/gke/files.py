"""How a pod gets each file: from a bucket, from a volume, or from a ConfigMap.

A file in a bucket, or under the folder of a --volume, is used where it is. Data and checkpoints
must be there, and the code of --model may be on a volume but not in a bucket. Any other config,
file that it names, limits file or module is carried in a ConfigMap, which is mounted at
/etc/tpuinput.

A pod reads its files again at each restart. The ConfigMap cannot change, but files in a bucket can.
"""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from tpuinput import SpecError
from tpuinput._console import UsageError
from tpuinput._launch import sources
from tpuinput._model import user_model
from tpuinput._storage.places import BUCKET_SCHEMES, Place
from tpuinput._train.job.job import Job
from tpuinput._train.job.options import TrainOptions

CARRIED_FOLDER = "/etc/tpuinput"
# `kubectl apply` keeps a copy of an object in an annotation, and annotations hold 256 KiB.
MOST_CARRIED_BYTES = 250 * 1024


class PodFiles:
    """What the pods can see.

    Attributes:
        claims: The PersistentVolumeClaim that is mounted at each folder.
        carried: The local files that go into a ConfigMap, by their path under `CARRIED_FOLDER`.
    """

    def __init__(self, volumes: Sequence[str]) -> None:
        self.claims: dict[str, str] = {}
        self.carried: dict[str, Path] = {}
        for claim, _, given in (volume.partition(":") for volume in volumes):
            folder = os.path.normpath(f"/{given.lstrip('/')}")
            if folder in self.claims or any(
                _is_below(*paths) for paths in ((folder, CARRIED_FOLDER), (CARRIED_FOLDER, folder))
            ):
                raise UsageError(f'"{folder}" is in use in the pods. Give --volume another folder.')
            self.claims[folder] = claim

    def can_see(self, place: str) -> bool:
        (found := Place.of(place)).check_spelling()
        path = os.path.normpath(found.rest)
        is_mounted = found.is_local and any(_is_below(path, folder) for folder in self.claims)
        return is_mounted or found.scheme in (*BUCKET_SCHEMES, "abfs", "abfss", "hdfs")

    def check(self, options: TrainOptions, data: Sequence[str]) -> None:
        """Refuses data that the pods cannot read, and checkpoints that would end with them."""
        how = "Give a bucket's URI, or a path under the folder of a --volume=CLAIM:/FOLDER."
        if not options.model_dir:
            raise UsageError(f"--jobset needs a --model_dir, where a new pod resumes from. {how}")
        if not self.can_see(options.model_dir):
            is_local = Place.of(options.model_dir).is_local
            fault = (
                "would not outlive a pod" if is_local else "is in no storage that a pod can reach"
            )
            raise SpecError(f'--model_dir="{options.model_dir}" {fault}. {how}')
        for place in [*data, *options.eval_files, *filter(None, [options.warm_start])]:
            if not self.can_see(place):
                raise SpecError(f'The pods cannot see "{place}". Copy it to where they can. {how}')

    def config_in_pod(self, job: Job, config: str) -> str:
        """Returns the config's place in a pod. The files that it names stay beside it."""
        if self.can_see(config):
            sources.refuse_unseen_files(job, self.can_see)
            return config
        local = Path(Place.of(config).path)
        for name in sources.files_beside(job, local.parent, self.can_see):
            self._carry(local.parent / name, f"config/{name.as_posix()}")
        return self._carry(local, f"config/{local.name}")

    def options_in_pod(self, options: TrainOptions) -> TrainOptions:
        """Returns the options, with the places that the limits and the model have in a pod."""
        limits = list(options.limits)
        for index, place in enumerate(limits):
            if not self.can_see(place):
                local = Path(Place.of(place).path)
                limits[index] = self._carry(local, f"limits/{index}/{local.name}")
        model = options.model
        if model:
            location = user_model.locate(model)
            folder = str(location.folder)
            if not self.can_see(folder):
                folder = f"{CARRIED_FOLDER}/model"
                for file in sources.model_files(location):
                    self._carry(file, f"model/{file.relative_to(location.folder).as_posix()}")
            model = f"{folder}/{location.module}:{location.name}"
        return dataclasses.replace(options, limits=limits, model=model)

    def too_large(self) -> SpecError:
        name, file = max(self.carried.items(), key=lambda item: item[1].stat().st_size)
        advice = {
            "config": "Copy the config and the files that it names to a bucket, and give its URI.",
            "limits": "Copy it to a bucket, and give --limits its URI.",
            "model": "Keep the model's folder on a --volume with the same path on this machine.",
        }
        return SpecError(
            f"The JobSet carries at most {MOST_CARRIED_BYTES // 1024} KiB of this machine's files, "
            f'and "{file}" takes {file.stat().st_size / 1024:,.0f}. {advice[name.split("/")[0]]}'
        )

    def _carry(self, file: Path, name: str) -> str:
        self.carried[name] = file
        if file.stat().st_size > MOST_CARRIED_BYTES:  # Known without reading it.
            raise self.too_large()
        return f"{CARRIED_FOLDER}/{name}"


def _is_below(path: str, folder: str) -> bool:
    return PurePosixPath(path).is_relative_to(folder)
