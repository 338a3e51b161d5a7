"""Keeps the servers that Beam starts for workers on this machine off the network.

With `--direct_running_mode=multi_threading` or `multi_processing`, Beam's FnApiRunner binds its
gRPC servers to every interface. They ask for no password, and one of them serves any file that this
process can read. Beam has no option for the address, but these workers connect to `localhost`. So
for the length of a job, Beam's two modules get a `grpc` whose servers bind to that name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.runners.portability import local_job_service
from apache_beam.runners.portability.fn_api_runner import worker_handlers

grpc = worker_handlers.grpc


class _LoopbackGrpc:
    def __getattr__(self, name: str) -> Any:
        return getattr(grpc, name)

    def server(self, *arguments: Any, **keywords: Any) -> Any:
        server = grpc.server(*arguments, **keywords)
        bind = server.add_insecure_port
        server.add_insecure_port = lambda address: bind(address.replace("[::]:", "localhost:"))
        return server


@contextmanager
def local_servers_on_loopback(options: PipelineOptions) -> Iterator[None]:
    """Leaves other modes alone, since a worker in a container connects by another address."""
    has_local_workers = options.view_as(DirectOptions).direct_running_mode != "in_memory"
    modules = (worker_handlers, local_job_service) if has_local_workers else ()
    for module in modules:
        vars(module)["grpc"] = _LoopbackGrpc()
    try:
        yield
    finally:
        for module in modules:
            vars(module)["grpc"] = grpc
