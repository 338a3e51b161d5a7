"""The TensorFlow adapter: static batches, checked ids, and an equal share for every replica."""

try:
    import tensorflow  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ModuleNotFoundError(
        'tpuinput.tf needs TensorFlow. Install it with: pip install "tpuinput[tf]". '
        "A TPU machine needs another TensorFlow: set it up with "
        "tpuinput launch --install --tpu_name=NAME --zone=ZONE.",
        name="tensorflow",
    ) from None

from tpuinput.tf import seq2seq
from tpuinput.tf._distribute.agreement import agree
from tpuinput.tf._distribute.batching import batch
from tpuinput.tf._distribute.pipelines import distribute
from tpuinput.tf._ids.clean import clean
from tpuinput.tf._ids.feature_configs import from_feature_configs, to_feature_configs
from tpuinput.tf._read.dataset import read_dataset
from tpuinput.tf._read.parse import parse
from tpuinput.tf._sparsecore.packing import pack
from tpuinput.tf._strategy import topology_of
from tpuinput.tf._validate.inputs import (
    batch_dimension,
    steps_per_epoch,
    validate_inputs,
    validate_per_replica,
)
from tpuinput.tf._validate.shapes import assert_element_shape

__all__ = [
    "agree",
    "assert_element_shape",
    "batch",
    "batch_dimension",
    "clean",
    "distribute",
    "from_feature_configs",
    "pack",
    "parse",
    "read_dataset",
    "seq2seq",
    "steps_per_epoch",
    "to_feature_configs",
    "topology_of",
    "validate_inputs",
    "validate_per_replica",
]
