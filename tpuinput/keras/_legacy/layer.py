"""The TensorFlow Recommenders embedding layer, behind our specs and the build hook."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf
import tf_keras

from tpuinput._batch.ids import to_ids
from tpuinput._plan.limits import Limits
from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec.errors import SpecError
from tpuinput.keras._legacy import batch_size, saving
from tpuinput.keras._legacy import inputs as _inputs
from tpuinput.keras._legacy._compat import get_mask, running_step, set_mask
from tpuinput.keras._legacy.lookup import lookup_feature, mask_of, output_shape, placeholders
from tpuinput.keras._legacy.models.wrappers import install
from tpuinput.keras._legacy.optimizers import Optimizer
from tpuinput.keras._legacy.settings import Initializer, LegacySettings
from tpuinput.keras._legacy.tables.holder import Hardware, TableHolder
from tpuinput.keras._legacy.versions import recommenders_layer, refuse_keras_3
from tpuinput.keras._shared import batches, functional, tf_blocks
from tpuinput.keras._shared.masks import masks_by_lengths, safe_for_padding
from tpuinput.keras._shared.tf_blocks import Masked, are_packed
from tpuinput.tf._assertions import plain_python
from tpuinput.tf._ids.locating import FeatureInput
from tpuinput.tf._sparsecore.stacks import EmbeddingConfig


@tf_keras.utils.register_keras_serializable(package="tpuinput")
class TPUEmbedding(TableHolder):
    """Looks up features: in a TPU's embedding hardware where there is some, else with a gather.

    It is a tf-keras layer, so set `TF_USE_LEGACY_KERAS=1` before TensorFlow is imported. Create it
    in the strategy's scope. On every device it holds training and evaluation to one static batch
    size, as a TPU does.

    Args:
        features: Any nest of `FeatureSpec`.
        optimizer: What the embedding hardware updates the tables with: SGD, Adagrad, Adam or Ftrl
            from `tf.keras.optimizers.legacy` or `tf.tpu.experimental.embedding`, AdagradMomentum
            from the latter, a name such as `"adagrad"`, or a dict of them by table name. Without
            such hardware the tables are trainable variables, which the model's optimizer updates;
            it may then be None.
        plan: The plan that `tpuinput.tf.distribute` packs with. The layer then takes its buffers:
            SparseCores read them, and other devices look them up with TensorFlow ops.
        per_core_batch_size: The rows of one core, for when the input's shapes do not give them.
        cleaned: Whether the input has been through `tpuinput.tf.clean`. Otherwise the layer
            applies the specs' rules itself, which it cannot do on a TPU or under XLA.
        initializer: A Keras initializer, its name, or a dict of them by table name. The default is
            a truncated normal with a standard deviation of `1 / sqrt(dim)`.
        limits: `{table name: Limits}` for SparseCores with no `plan`, fitted without stacking.
            They turn TensorFlow's table stacking off.
        pipeline_execution_with_tensor_core: Whether a TPU overlaps lookups with the dense step,
            which makes them one step old.
        sparse_core_embedding_config: TensorFlow's `SparseCoreEmbeddingConfig`.
        **kwargs: The arguments of any layer, such as `name`.
    """

    __module__ = "tpuinput.keras"  # Saved models record it.

    def __init__(
        self,
        features: Any,
        optimizer: Optimizer | Mapping[str, Optimizer],
        *,
        plan: Plan | None = None,
        per_core_batch_size: int | None = None,
        cleaned: bool = False,
        initializer: Initializer | Mapping[str, Initializer] = None,
        limits: Mapping[str, Limits] | None = None,
        pipeline_execution_with_tensor_core: bool = False,
        sparse_core_embedding_config: EmbeddingConfig | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_keras_3()
        recommenders_layer()
        settings = LegacySettings(
            features=features,
            optimizer=optimizer,
            initializer=initializer,
            limits={} if limits is None else limits,
            plan=plan,
            per_core_batch_size=per_core_batch_size,
            cleaned=cleaned,
            pipeline_execution_with_tensor_core=bool(pipeline_execution_with_tensor_core),
            sparse_core_embedding_config=sparse_core_embedding_config,
        )
        # A cast would stand between the dataset and the hardware, and would round weights.
        super().__init__(settings, **{"autocast": False, **kwargs})

    def __call__(self, inputs: Any, weights: Any = None, **kwargs: Any) -> Any:
        """Calls the layer on tensors, or on any form of ids that `tpuinput.to_ids` takes."""
        refuse_keras_3(inputs)
        settings, whole = self._settings, inputs
        if weights is None:
            inputs, weights = _inputs.unpaired(inputs, settings)
        else:
            inputs = batches.features_in(settings, inputs)
        inputs, weights = functional.traded(settings, inputs, weights)
        serving = kwargs.get("serving") or batch_size.is_exporting()
        given = self._given(inputs, weights, serving or batch_size.is_rebuilding())
        if not are_packed(given):
            given = list(map(_inputs.as_tensors, given))
        ids = self._nest(given, (feature.ids for feature in given))
        if any(feature.weights is not None for feature in given):
            kwargs["weights"] = self._nest(given, (feature.weights for feature in given))
        is_copy = self._is_loaded and _inputs.is_symbolic(ids)
        with batch_size.called_to("rebuild") if is_copy else contextlib.nullcontext():
            if not self.built:
                self._build_for(given, serving)
            vectors = super().__call__(ids, **kwargs)
        if batch_size.is_exporting() and not are_packed(given):
            self._mask_again(given, vectors)
        for sequence, mask in masks_by_lengths(settings, whole, given, vectors):
            if (by_weights := get_mask(sequence)) is not None:
                set_mask(sequence, tf.logical_or(by_weights, mask))
        return vectors

    def _build_for(self, given: list[FeatureInput], serving: bool) -> None:
        """Builds the layer where the shapes that Keras would give `build` do not serve."""
        structure = self._settings.structure
        self._is_loaded |= batch_size.is_rebuilding()
        if are_packed(given):
            tf_blocks.blocks_in(self._settings, given)  # Its errors say more than those of build.
            self.build(structure.unflatten([None] * len(given)))
        elif serving or batch_size.is_rebuilding() or running_step() == "predict":
            self._build_for_any_size(next(iter(given[0].ids.shape), None))
        elif any(_inputs.is_sparse(feature.ids) for feature in given):
            self.build(structure.unflatten(_inputs.shape_of(feature.ids) for feature in given))

    def _mask_again(self, given: list[FeatureInput], vectors: Any) -> None:
        """While it saves, Keras makes `call` a `tf.function`, whose results have no masks."""
        settings = self._settings
        found = settings.structure.match(vectors, "the vectors", optional=True)
        by_path = dict(zip(settings.structure.paths, found, strict=True))
        for feature in given:
            if feature.spec.sequence and get_mask(tensor := by_path[feature.path]) is None:
                set_mask(tensor, mask_of(feature, None, cleaned=settings.cleaned, on_tpu=False))

    def call(self, inputs: Any, weights: Any = None, serving: bool = False) -> Any:
        """Returns each feature's vectors: `[batch, dim]`, or `[batch, max_length, dim]`.

        They have the layer's compute dtype. A sequence's carry a Keras mask of its rows' lengths.

        Args:
            inputs: One core's ids, dense, ragged or sparse, in the structure of the features; or
                the pair of those and their weights; or a batch that has them as `"features"`.
            weights: One weight for each id, in the same structure. A feature that is None or left
                out has weights of 1.
            serving: Whether to take any batch size, and some of the features alone. A SavedModel
                always does.
        """
        return self._call(inputs, weights, serving)

    # Apart from `call`, whose signature Keras reads. No branch here depends on a tensor.
    @plain_python
    def _call(self, inputs: Any, weights: Any, serving: bool) -> Any:
        serving = serving or batch_size.is_exporting()
        given = self._given(inputs, weights, serving or batch_size.is_rebuilding())
        if are_packed(given):
            found = self._call_on_buffers(given)
        elif batch_size.is_rebuilding():  # The ids may be floats, which Keras builds with.
            found = [placeholders(feature, None) for feature in given]
        else:
            found = self._call_on_ids(given, serving)
        if not serving and running_step() != "predict":  # These may have other rows than a step.
            found = [(vectors, safe_for_padding(mask)) for vectors, mask in found]
        return self._nest(given, (_finished(*pair, self.compute_dtype) for pair in found))

    def _call_on_ids(self, given: list[FeatureInput], serving: bool) -> list[Masked]:
        settings, on_tpu = self._settings, self._hardware is not None
        for feature in given:
            _inputs.check(feature, cleaned=settings.cleaned)
        may_vary = not on_tpu and batch_size.may_vary(settings, given, loaded=self._is_loaded)
        size = None
        if not serving and not may_vary:
            if self._size_is_open and batch_size.static_rows(given):
                self.build(self._nest(given, (_inputs.shape_of(one.ids) for one in given)))
            size = self._built_plan().per_core_batch_size
        batch_size.check_shapes(given, size)
        if on_tpu and running_step() == "build":  # Only a step can reach the TPU.
            return [placeholders(feature, size) for feature in given]
        if on_tpu:
            settings.check_rules_for_tpu()
        if self._in_hardware:
            vectors = self._call_hardware(given, serving)
            masks = [mask_of(feature, size, cleaned=True, on_tpu=True) for feature in given]
            return list(zip(vectors, masks, strict=True))
        tables, options = self.embedding_tables, {"cleaned": settings.cleaned, "on_tpu": on_tpu}
        try:
            return [lookup_feature(tables[x.spec.table.name], x, size, **options) for x in given]
        except tf.errors.InvalidArgumentError:  # Only eager ops raise here.
            _, specs, ids, weights = (self._nest(given, part) for part in zip(*given, strict=True))
            to_ids(specs, ids, weights=weights)  # Raises it as a BatchError.
            raise

    @plain_python
    def use_of_limits(self, inputs: Any) -> dict[str, tf.Tensor]:
        """Returns for each stack the largest share of any limit that a replica's step needed.

        Above 1, the step was split or lost ids. On a TPU, call it outside `strategy.run`. For input
        that is not packed, the result is empty.
        """
        given = self._given(*_inputs.unpaired(inputs, self._settings), False)
        if not are_packed(given):
            return {}
        form, blocks = tf_blocks.blocks_in(self._settings, given)
        return form.use_of_limits(blocks)

    def compute_output_shape(self, input_shape: Any) -> Any:
        """Returns the shapes of the vectors."""
        settings = self._settings
        shapes = settings.structure.match(input_shape, "the layer's input")
        return settings.structure.unflatten(
            output_shape(spec, tf.TensorShape(shape)[0])
            for spec, shape in zip(settings.specs, shapes, strict=True)
        )

    def get_config(self) -> dict[str, Any]:
        """Returns the layer's arguments as plain data, with a `format_version`."""
        policy = self.dtype_policy
        dtype = self.dtype if policy.compute_dtype == self.dtype else policy.name
        config = {"name": self.name, "trainable": self.trainable, "dtype": dtype}
        return config | saving.to_config(self._settings)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "TPUEmbedding":
        """Returns a new layer, not yet built, from what `get_config` returned."""
        layer = cls(**saving.to_arguments(config))
        layer._is_loaded = True
        return layer

    def _given(self, inputs: Any, weights: Any, some: bool) -> list[FeatureInput]:
        """Returns the input of each feature. With `some`, any feature may be left out."""
        return [FeatureInput(*one) for one in self._settings.matched(inputs, weights, some=some)]

    def _nest(self, given: list[FeatureInput], values: Iterable[Any]) -> Any:
        return self._settings.nested((feature.path for feature in given), values)

    def _call_hardware(self, given: list[FeatureInput], serving: bool) -> list[tf.Tensor]:
        if serving:
            raise SpecError(
                "The tables are in the TPU's embedding hardware, which cannot serve or be "
                "exported. Build the model outside the TPU strategy, and restore a checkpoint; "
                "or save a .keras file, and load it there."
            )
        if self._settings.plan and view_of(self._settings.plan).replicated:
            raise SpecError(
                "With replicate_below, SparseCores take only packed input. Give distribute the "
                "layer's plan=."
            )
        sparsecore = self._hardware == Hardware.V2
        forms = [_inputs.for_hardware(feature, sparsecore=sparsecore) for feature in given]
        ids, weights = map(self._settings.structure.unflatten, zip(*forms, strict=True))
        if sparsecore:
            return list(self._embedding.from_ids(ids, weights))
        return self._settings.structure.match(self._embedding(ids, weights), "the vectors")

    def _call_on_buffers(self, given: list[FeatureInput]) -> list[Masked]:
        settings, tables = self._settings, self.embedding_tables
        if self._hardware != Hardware.V2:
            return tf_blocks.vectors_of_blocks(settings, given, tables)
        vectors = self._embedding.from_blocks(*tf_blocks.blocks_in(settings, given))
        return tf_blocks.completed(settings, given, tables, vectors)


def _finished(vectors: tf.Tensor, mask: tf.Tensor | None, dtype: str | None) -> tf.Tensor:
    vectors = tf.cast(vectors, dtype or tf.float32)
    if mask is not None:
        set_mask(vectors, mask)
    return vectors


install(TPUEmbedding)
