"""`install`: the drop-in under everything that calls jax-tpu-embedding."""

import contextlib
import dataclasses
import math
import sys
import types
from typing import Any

import jax
from jax_tpu_embedding.sparsecore.lib.nn import embedding
from jax_tpu_embedding.sparsecore.lib.nn.embedding_spec import FeatureSpec

from tpuinput._spec.nest import Nest
from tpuinput.jax._drop_in import preprocess


def install() -> contextlib.ExitStack:
    """Makes jax-tpu-embedding, and every library built on it, preprocess with tpuinput.

    Use it with Flax's layers, keras-rs or RecML, which call jax-tpu-embedding themselves. It
    replaces that library's two preprocessing functions with the drop-ins of the same names, also in
    modules that have already imported them by name. It lasts for the whole process, until
    `uninstall`. A second call changes nothing.

    While it is installed, a feature with `output_shape=(batch, length, dim)` takes ids of shape
    `[batch, length, 1]` and gives activations of its `output_shape`. By itself, jax-tpu-embedding
    aborts on such ids, and returns `[batch, dim]` for such a feature.

    Returns:
        A context manager, which you may ignore. Leaving its `with` block undoes this call.

    Example:
        >>> import tpuinput.jax
        >>> from jax_tpu_embedding.sparsecore.lib.nn import embedding
        >>> ours = tpuinput.jax.preprocess_sparse_dense_matmul_input
        >>> with tpuinput.jax.install():
        ...     embedding.preprocess_sparse_dense_matmul_input is ours
        True
    """
    undo = contextlib.ExitStack()
    if any(getattr(embedding, name) is not ours for name, ours in _OURS.items()):
        undo.callback(uninstall)
    for name, ours in _OURS.items():
        _rebind(name)
        setattr(embedding, name, ours)
    return undo


def uninstall() -> None:
    """Undoes `install`, so that jax-tpu-embedding uses its own functions again.

    Functions that you imported from `tpuinput.jax` keep working. Without `install`, it does
    nothing.

    Example:
        >>> import tpuinput.jax
        >>> from jax_tpu_embedding.sparsecore.lib.nn import embedding
        >>> original = embedding.preprocess_sparse_dense_matmul_input
        >>> _ = tpuinput.jax.install()
        >>> tpuinput.jax.uninstall()
        >>> embedding.preprocess_sparse_dense_matmul_input is original
        True
    """
    for name, ours in _OURS.items():
        if getattr(embedding, name) is ours:
            setattr(embedding, name, _ORIGINALS[name])
    _rebound.close()


def _rebind(name: str) -> None:
    """Reaches the modules that have run `from ...embedding import name`."""
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and vars(module).get(name) is _ORIGINALS[name]:
            setattr(module, name, _OURS[name])
            _rebound.callback(setattr, module, name, _ORIGINALS[name])


def unstack_embedding_activations(
    activations: dict[str, jax.Array], feature_specs: Nest[FeatureSpec], *args: Any, **kwargs: Any
) -> Any:
    """The original takes only the first `output_shape[0]` rows of a feature."""

    def flat(spec: FeatureSpec) -> FeatureSpec:
        *rows, dim = spec.output_shape
        if len(rows) < 2:
            return spec
        return dataclasses.replace(spec, output_shape=(math.prod(rows), dim))

    def nested(spec: FeatureSpec, rows: jax.Array) -> jax.Array:
        return rows.reshape(-1, *spec.output_shape[1:]) if len(spec.output_shape) > 2 else rows

    unstack = _ORIGINALS["unstack_embedding_activations"]
    found = unstack(activations, jax.tree.map(flat, feature_specs), *args, **kwargs)
    return jax.tree.map(nested, feature_specs, found)


_REPLACEMENTS = (
    preprocess.preprocess_sparse_dense_matmul_input,
    preprocess.preprocess_sparse_dense_matmul_input_from_sparse_tensor,
    unstack_embedding_activations,
)
_OURS = {function.__name__: function for function in _REPLACEMENTS}
_ORIGINALS = {name: getattr(embedding, name) for name in _OURS}
_rebound = contextlib.ExitStack()  # Closing it undoes each `_rebind`.
