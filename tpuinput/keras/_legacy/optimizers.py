"""The optimizers that embedding hardware can apply to a table."""

import copy
from collections.abc import Mapping
from typing import TypeAlias, get_args

import tensorflow as tf
from tf_keras.optimizers import legacy

from tpuinput._spec.errors import SpecError

TpuOptimizer: TypeAlias = (
    tf.tpu.experimental.embedding.SGD
    | tf.tpu.experimental.embedding.Adagrad
    | tf.tpu.experimental.embedding.AdagradMomentum
    | tf.tpu.experimental.embedding.Adam
    | tf.tpu.experimental.embedding.FTRL
)
KerasOptimizer: TypeAlias = legacy.SGD | legacy.Adagrad | legacy.Adam | legacy.Ftrl
Optimizer: TypeAlias = TpuOptimizer | KerasOptimizer | str | None
TPU_OPTIMIZERS = {kind.__name__: kind for kind in get_args(TpuOptimizer)}
KERAS_OPTIMIZERS = {kind.__name__: kind for kind in get_args(KerasOptimizer)}
_BY_NAME = {name.lower().replace("mom", "_mom"): kind for name, kind in TPU_OPTIMIZERS.items()}


def check_optimizer(optimizer: Optimizer) -> None:
    """Refuses an optimizer that a TPU cannot apply to a table."""
    if isinstance(optimizer, TpuOptimizer | KerasOptimizer) or optimizer in [None, *_BY_NAME]:
        return
    kind = type(optimizer)
    found = repr(optimizer) if isinstance(optimizer, str) else f"{kind.__module__}.{kind.__name__}"
    raise SpecError(
        f"A TPU cannot update tables with the optimizer {found}. Use SGD, Adagrad, Adam or Ftrl "
        "from tf.keras.optimizers.legacy or tf.tpu.experimental.embedding, AdagradMomentum from "
        'the latter, or one of the names "sgd", "adagrad", "adagrad_momentum", "adam" and "ftrl".'
    )


def hardware_optimizers(
    given: Mapping[str, Optimizer], *, keras_slots: bool
) -> dict[str, TpuOptimizer]:
    """Returns each table's optimizer as one of `tf.tpu.experimental.embedding`.

    Args:
        given: Each table's optimizer, in any form that `check_optimizer` takes. None is refused.
        keras_slots: Whether a Keras optimizer keeps the slots. It cannot make SparseCores' kind.
    """
    from tensorflow_recommenders.layers.embedding import tpu_embedding_layer

    for name, optimizer in given.items():
        if optimizer is None:
            raise SpecError(
                f'table "{name}" has no optimizer, and this TPU updates tables itself. Give the '
                'layer one, such as "adagrad".'
            )

    def translate(optimizer: Optimizer) -> TpuOptimizer:
        if isinstance(optimizer, str):
            result = _BY_NAME[optimizer]()
        elif isinstance(optimizer, legacy.Optimizer):
            result = tpu_embedding_layer.translate_keras_optimizer(optimizer)
            if not keras_slots:
                result.slot_variable_creation_fn = None
        else:
            result = copy.copy(optimizer)
        # TensorFlow writes this bool to an enum, which protobuf 7 refuses.
        result.low_dimensional_packing_status = int(result.low_dimensional_packing_status)
        return result

    distinct = {id(optimizer): optimizer for optimizer in given.values()}
    translated = {key: translate(optimizer) for key, optimizer in distinct.items()}
    return {name: translated[id(optimizer)] for name, optimizer in given.items()}


def new_to_recommenders(given: Mapping[str, Optimizer]) -> dict[str, TpuOptimizer]:
    """Returns those of the tables' optimizers that TensorFlow has, and Recommenders refuses."""
    kind = tf.tpu.experimental.embedding.AdagradMomentum
    new = {k: one for k, one in given.items() if one == "adagrad_momentum" or type(one) is kind}
    return hardware_optimizers(new, keras_slots=False)
