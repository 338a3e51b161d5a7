"""`Runner` as Apache Beam pipelines. An element is a task's number or a block, never one row.

The jobs stay within Dataflow's limits, though they have not been run there:

- A job's request may have 10 MB. Ours is under 25 kB for any data, since its tasks are in the
  temporary folder of `exchange.py`.
- An element may have 2 GB, or 80 MB on Streaming Engine. Ours has at most 32 MiB, and a larger part
  goes through the temporary folder.
- A key may have 1.5 MB. Ours is an integer.
- A job may have 2,000 workers. Tasks go out in up to 4,096 groups.

A job that is cancelled or drained is an error, and Ctrl-C cancels the job. Beam shows its flags to
everyone who can see the job, so `--temp_location` may hold no credentials. Those of an input, an
output or a `filesystem` reach the workers through the temporary folder, which must be private.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qs

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    PortableOptions,
    StandardOptions,
)
from apache_beam.runners.runner import PipelineState

from tpuinput._analysis.runners._compat import local_servers_on_loopback
from tpuinput._analysis.runners.exchange import Driver, Worker, temporary_folder
from tpuinput._analysis.runners.probe import probe, refuse_local
from tpuinput._analysis.runners.runner import Gather, P, R, Scatter, T
from tpuinput._config.model import Config, histories_of, sources_of, vocabularies_of, with_sources
from tpuinput._config.vocabulary import Vocabulary
from tpuinput._parse.joins.copies import with_files_in
from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._storage import objects
from tpuinput._storage.files import File
from tpuinput._storage.places import Place

# With these, a job does not run now or does not end.
_UNFIT_FLAGS = {
    "streaming": StandardOptions,
    "template_location": GoogleCloudOptions,
    "output_executable_path": PortableOptions,
}
_PUBLIC_OPTIONS = {"endpoint_override", "scheme", "region", "project_id", "retry_limit_seconds"}


class BeamRunner:
    def __init__(self, name: str, flags: Sequence[str]) -> None:
        self._name, self._flags, self._is_checked = name, list(flags), False
        # The workers of any other runner may mount this machine's folders.
        self._is_dataflow = "dataflow" in name.rpartition(".")[2].lower()
        with self._refusing():
            beam.runners.create_runner(name)
            options = self._options()
            given = options.view_as(GoogleCloudOptions).temp_location
            unfit = [k for k, view in _UNFIT_FLAGS.items() if getattr(options.view_as(view), k)]
        if unfit:
            raise SpecError(
                f"This command runs batch jobs and waits for their results. Leave --{unfit[0]} out."
            )
        self._parent = _temp_location(given) if given else None
        if self._is_dataflow and not (self._parent and self._parent.scheme == "gs"):
            raise SpecError(
                f"The workers of {name} do not share this machine's disk. Give Beam a folder for "
                "their tasks and results: --temp_location=gs://BUCKET/tmp."
            )

    def check_workers(self, files: Sequence[File], out: Place | None) -> None:
        if self._is_dataflow:
            refuse_local(self._name, files, out)
        if not self._is_checked:
            probe(self.map, files, out)
        self._is_checked = True

    def map(self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[R]:
        with temporary_folder(self._parent) as folder:
            driver, worker = Driver(folder), Worker(folder)
            groups = driver.send(function, tasks)
            self._run(driver, groups, "Work" >> beam.Map(worker.map))
            yield from driver.results_of_map(groups)

    def shuffle(
        self, scatter: Scatter[T, P], tasks: Sequence[T], gather: Gather[P, R]
    ) -> Iterator[R]:
        with temporary_folder(self._parent) as folder:
            driver, worker = Driver(folder), Worker(folder)
            groups = driver.send((scatter, gather), tasks)
            scattering = "Scatter" >> beam.FlatMap(worker.scatter)
            gathering = "Gather" >> beam.Map(worker.gather)
            self._run(driver, groups, scattering | beam.GroupByKey() | gathering)
            yield from driver.results_of_shuffle(groups)

    @contextmanager
    def shared(self, config: Config) -> Iterator[Config]:
        if config.prepared_from and histories_of(config):  # Stored events may be parsed again.
            with self.shared(config.prepared_from) as raw:
                yield replace(config, prepared_from=raw)
            return
        with temporary_folder(self._parent) as folder:
            copies: dict[Vocabulary | None, Vocabulary] = {}
            # One with no digest is yet to be written.
            for one in (one for one in vocabularies_of(config).values() if one.digest):
                copies[one] = replace(one, path=(folder / one.digest).full)
                with objects.naming(folder, ", the temporary folder, cannot be written"):
                    objects.put(folder / one.digest, one.lines())
            sources = (
                replace(s, vocabulary=copies.get(s.vocabulary, s.vocabulary))
                for s in sources_of(config)
            )
            yield with_files_in(folder / "joins", with_sources(config, sources))

    def _options(self) -> PipelineOptions:
        return PipelineOptions(self._flags, runner=self._name, no_wait_until_finish=False)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, AttributeError, ValueError, SystemExit) as error:
            raise SpecError(
                f'Beam refuses the runner "{self._name}" or its flags: {error}'
            ) from None

    def _run(self, driver: Driver, groups: int, steps: beam.PTransform) -> None:
        """Gives each group's number to the steps, and waits for the job's end."""
        with self._refusing():
            pipeline = beam.Pipeline(options=self._options())
        try:
            with local_servers_on_loopback(self._options()), pipeline:
                numbers = pipeline | beam.Create([groups]) | "Number" >> beam.FlatMap(_numbers)
                numbers | beam.Reshuffle() | steps
        except KeyboardInterrupt:
            _cancel(pipeline)
            raise
        except Exception as error:  # Each runner has classes of its own.
            _cancel(pipeline)
            if refusal := driver.refusal_in(str(error)):
                raise refusal from None
            # The lines between are a worker's traceback.
            first, *rest = f"{type(error).__name__}: {error}".strip().splitlines()
            said = " ... ".join([first, *rest[-1:]])
            raise BatchError(f"The job on {self._name} failed: {said}") from error
        if (state := pipeline.result.state) != PipelineState.DONE:
            raise BatchError(
                f"The job on {self._name} ended as {state}, so no result is used. Run it again."
            )


def _numbers(count: int) -> Iterable[int]:
    return range(count)


def _cancel(pipeline: Any) -> None:
    """A job that nobody waits for would keep running, and cost money, without its folder."""
    with suppress(Exception):  # It may not have started, and not every runner can.
        if not PipelineState.is_terminal(pipeline.result.state):
            pipeline.result.cancel()


def _temp_location(given: str) -> Place:
    place = Place.of(given)
    if ":" in place.user or not _PUBLIC_OPTIONS.issuperset(parse_qs(place.options[1:])):
        raise SpecError(
            f"Beam shows its flags to all who can see the job, so --temp_location={place} takes no "
            f"credentials, and no options but {', '.join(sorted(_PUBLIC_OPTIONS))}. Give this "
            "machine and the workers their credentials in the environment."
        )
    return Place.of(place.full)  # A worker has another working folder.
