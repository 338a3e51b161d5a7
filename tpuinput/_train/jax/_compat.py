"""The private names of JAX that only the trainer uses, each with its reason."""

from typing import Any

from jax.extend.backend import register_backend_factory

from tpuinput._spec.private import private_name


def _private(module: str, name: str) -> Any:
    message = f"{module} has no {name}. Install JAX 0.10 to 0.12, or upgrade tpuinput."
    return private_name(module, name, if_missing=message)


def bind_cpu_collectives(address: str) -> None:
    """Has Gloo listen on this address. JAX has no option for that, and uses the host name's."""

    def make_client() -> Any:
        client = _private("jax._src.distributed", "global_state.client")
        gloo = _private("jaxlib._jax", "make_gloo_tcp_collectives")(client, hostname=address)
        return _private("jax._src.xla_bridge", "make_cpu_client")(collectives=gloo)

    register_backend_factory("cpu", make_client, fail_quietly=False)
