"""`Runner` as Apache Beam pipelines. An element is a task or a block of rows, and never one row."""

import pickle
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions

from tpuinput._analysis.runners.runner import Gather, P, R, Scatter, T
from tpuinput._config.model import Config, sources_of, vocabularies_of, with_sources
from tpuinput._config.vocabulary import Vocabulary
from tpuinput._spec.errors import Error, SpecError

_Named = tuple[int, int, bytes]  # A part, after its task's number and its place in that task.
_FAILED = -1  # The key of tasks' errors. Raised on a worker, one would only be tried again.


class BeamRunner:
    def __init__(self, name: str, flags: Sequence[str]) -> None:
        self._name, self._flags = name, list(flags)
        try:
            beam.runners.create_runner(name)
            shared = self._options().view_as(GoogleCloudOptions).temp_location
        except (ImportError, ValueError, SystemExit) as error:
            raise SpecError(f'Beam refuses the runner "{name}" or its flags: {error}') from None
        if shared:
            self._folder = FileSystems.join(shared, f"tpuinput-{uuid.uuid4().hex}")
        else:
            self._folder = tempfile.mkdtemp(prefix="tpuinput-")
        if "://" not in self._folder:
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def map(self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[R]:
        return self._run(tasks, "Work" >> beam.MapTuple(partial(_result, function)))

    def shuffle(
        self, scatter: Scatter[T, P], tasks: Sequence[T], gather: Gather[P, R]
    ) -> Iterator[R]:
        scattering = "Scatter" >> beam.FlatMapTuple(partial(_parts, scatter))
        gathering = "Gather" >> beam.MapTuple(partial(_gathered, gather))
        return self._run(tasks, scattering | beam.GroupByKey() | gathering)

    def shared(self, config: Config) -> Config:
        copies: dict[Vocabulary | None, Vocabulary] = {}
        for one in vocabularies_of(config).values():
            copies[one] = replace(one, path=FileSystems.join(self._folder, one.digest))
            with FileSystems.create(copies[one].path) as file:
                file.write(one.lines())
        sources = (replace(s, vocabulary=copies.get(s.vocabulary)) for s in sources_of(config))
        return with_sources(config, sources)

    def _options(self) -> PipelineOptions:
        return PipelineOptions(self._flags, runner=self._name)

    def _run(self, tasks: Sequence[T], stages: beam.PTransform) -> Iterator[Any]:
        """Each result is a file, so that this process can take them one at a time."""
        folder = FileSystems.join(self._folder, uuid.uuid4().hex)
        with beam.Pipeline(options=self._options()) as pipeline:
            numbered = pipeline | beam.Create(list(enumerate(map(pickle.dumps, tasks))))
            numbered | stages | "Store" >> beam.MapTuple(partial(_store, folder))
        (found,) = FileSystems.match([FileSystems.join(folder, "*.result")])
        paths = sorted(one.path for one in found.metadata_list)
        try:
            for path in paths:
                with FileSystems.open(path) as file:
                    result = pickle.loads(file.read())
                if isinstance(result, Error):
                    raise result
                yield result
        finally:
            FileSystems.delete(paths)


def _result(function: Callable[[T], R], number: int, task: bytes) -> tuple[int, bytes]:
    return number, _outcome(lambda: function(pickle.loads(task)))


def _outcome(work: Callable[[], R]) -> bytes:
    try:
        return pickle.dumps(work())
    except Error as error:
        return pickle.dumps(error)


def _parts(scatter: Scatter[T, P], number: int, task: bytes) -> Iterator[tuple[int, _Named]]:
    try:
        for index, (key, part) in enumerate(scatter(pickle.loads(task))):
            yield key, (number, index, pickle.dumps(part))
    except Error as error:
        yield _FAILED, (number, 0, pickle.dumps(error))


def _gathered(gather: Gather[P, R], key: int, parts: Iterable[_Named]) -> tuple[int, bytes]:
    def distinct() -> Iterator[P]:
        seen = set()
        for *name, part in parts:
            if tuple(name) not in seen:
                seen.add(tuple(name))
                yield pickle.loads(part)

    if key == _FAILED:
        return key, min(parts)[2]
    return key, _outcome(lambda: gather(key, distinct()))


def _store(folder: str, key: int, result: bytes) -> None:
    """A retry writes the same name again. The names sort as the keys do."""
    draft = FileSystems.join(folder, f"{uuid.uuid4().hex}.draft")
    with FileSystems.create(draft) as file:
        file.write(result)
    FileSystems.rename([draft], [FileSystems.join(folder, f"{key - _FAILED:012}.result")])
