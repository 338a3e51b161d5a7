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
    """An embedding layer for tf-keras, which uses a TPU's embedding hardware where there is some.

    Set `TF_USE_LEGACY_KERAS=1` before TensorFlow is imported, and `tpuinput.keras.TPUEmbedding` is
    this class. Create it in the strategy's scope. It wraps the layer of TensorFlow Recommenders,
    and runs on any TPU under `TPUStrategy`. It refuses to be used inside a Keras 3 model, which
    could not see its variables.

    | Device | Lookup | Input |
    |---|---|---|
    | CPU, GPU | A gather | Any. XLA needs `clean(dense=True)` and `cleaned=True`. |
    | A TPU with no embedding hardware | A gather from each core's copy | From `clean` |
    | The older embedding engine | TensorFlow's `TPUEmbedding` | From `clean`, not dense |
    | SparseCores | TensorFlow's `TPUEmbeddingV2` | From `clean`, not dense; or packed |

    Here `clean` is `tpuinput.tf.clean`. On a TPU with no embedding hardware, ragged and sparse
    features need a `max_length`, since shapes there are static.

    **Results and masks.** Each feature gives `[batch, dim]`. A sequence feature gives
    `[batch, max_length, dim]` with a Keras mask, so a recurrent layer stops at each row's end.
    Three results differ from those of Recommenders' layer on a CPU:

    - Dense ids of `[batch, k]` are combined into `[batch, dim]`. For `[batch, k, dim]`, set
      `sequence=True`.
    - A weight of 0 or less counts as it is. That layer drops such ids from sparse input.
    - An id outside its table, or a row over `max_length`, is an error unless the spec has a rule.

    **Batch sizes.** On every device, training and evaluation must keep to one batch size, so a
    short last batch fails on a laptop as it would on a TPU. These take any size:

    - `layer(ids, serving=True)`, a SavedModel, and `Model.predict`;
    - a function traced for `[None]`, unless you gave the layer a `per_core_batch_size`;
    - off a TPU, an eager call with no tape, if the layer has a plan or was loaded.

    **Feeding a model.** `fit`, `evaluate` and `predict` take the batches of
    `tpuinput.tf.read_dataset`, with or without `tpuinput.tf.distribute`, under the rules that the
    Keras 3 layer gives for labels and padded rows. A `BatchNormalization` still counts padded rows
    if it has several axes, a `virtual_batch_size`, or the fused kernel for images.

    **Packed input.** Give `distribute` and the layer the same `plan`, and the input pipeline packs
    the ids. Other devices look the same buffers up with TensorFlow ops, so a laptop fails on a
    batch that would pass a limit on the TPU.

    - Packing cleans the ids, so `clean` can go. If it stays, pass `cleaned=True` to both.
    - Each feature's place in a step holds the replica's buffers, so a model that needs the ids too
      must keep a copy under another key. Weights go in the dataset, as `(ids, weights)`.
    - On a TPU the plan must be for that slice. Elsewhere each replica stands for an equal number
      of the plan's cores, so one CPU can stand for a pod.
    - The tables of a stack need one optimizer.
    - The layer still takes plain ids, except on SparseCores with replicated tables.

    **Saving.** The layer works with `get_config`, `tf.train.Checkpoint`, `.keras` files,
    `save_weights` and SavedModel, and shared tables stay shared. Import `TPUEmbedding` before
    `load_model`. A model loads only in the Keras that saved it. A checkpoint or file that lacks
    one of the layer's tables is refused; to add or grow a table, use `warm_start`.

    - **`.keras` and `.weights.h5` files** hold the tables by id, so they move between CPUs and
      SparseCores, and between slices. Between SparseCores and other devices, the optimizers start
      afresh. On another slice a loaded layer warns and keeps its old limits, which every batch is
      still checked against. The older embedding engine cannot give its tables to such files or to
      `get_weights`, so use a checkpoint there.
    - **A TensorFlow checkpoint** moves between CPUs, GPUs and SparseCores, slices and stackings,
      with the optimizer's state. It may also be one of Recommenders' own layer, with the same table
      names. Where the layout differs, the layer reads one stack at a time into this host's memory,
      and TensorFlow counts those values as unused, so call `expect_partial()`. Off SparseCores, the
      state goes to the `legacy` optimizer that the layer was given. To move from SparseCores to
      the older embedding engine, restore and save on a CPU first.

    **Export.** A saved or exported model takes plain ids, even if it was trained on buffers. Where
    those were ragged, `model.export` takes dense ids too. A subclassed model that is loaded from a
    SavedModel takes only such requests; to train it again, save it as `.keras`. Tables in embedding
    hardware cannot be exported. Load a `.keras` file outside the TPU strategy, or build the model
    there and restore a checkpoint. Leave `cleaned` off, and the SavedModel cleans its own input.

    Args:
        features: Any nest of `FeatureSpec`. With a plan, pass `plan.features`.
        optimizer: What the embedding hardware updates the tables with: SGD, Adagrad, Adam or Ftrl
            from `tf.keras.optimizers.legacy` or `tf.tpu.experimental.embedding`, AdagradMomentum
            from the latter, a name such as `"adagrad"`, or a dict of them by table name. Without
            such hardware the model's optimizer updates the tables, so pass the same one to both.
            It may be None for a layer that never runs on such hardware.
        plan: The plan that `tpuinput.tf.distribute` packs with. The layer then has its stacks and
            limits, and takes its buffers.
        per_core_batch_size: The rows of one core, for when the input's shapes do not give them.
        cleaned: Whether the input has been through `tpuinput.tf.clean`. Otherwise the layer
            applies the specs' rules itself. It cannot under XLA, or on a TPU, where it refuses a
            spec whose rules change ids.
        initializer: A Keras initializer, its name, or a dict of them by table name. The default is
            a truncated normal with a standard deviation of `1 / sqrt(dim)`. On SparseCores, this
            host computes the values that a CPU would get, one stack at a time. An initializer that
            takes `shard_info` is left to TensorFlow.
        limits: `{table name: Limits}` for SparseCores with no `plan`, fitted without stacking.
            They turn TensorFlow's table stacking off, and size its buffers. With neither `plan` nor
            `limits`, TensorFlow allows 256 ids a partition, and a step on the TPU fails with more.
        pipeline_execution_with_tensor_core: Whether a TPU overlaps lookups with the dense step,
            which makes the vectors one step old.
        sparse_core_embedding_config: TensorFlow's `SparseCoreEmbeddingConfig`, which is passed on.
        **kwargs: The arguments of any Keras layer, such as `name`.

    Raises:
        SpecError: A TPU cannot apply the optimizer, the plan is for other features or has no
            limits, or both `plan` and `limits` are given.

    Example:
        >>> import tensorflow as tf
        >>> from tpuinput import FeatureSpec, TableSpec
        >>> from tpuinput.keras import TPUEmbedding
        >>> movies = TableSpec("movies", vocabulary_size=4, dim=2, combiner="sum")
        >>> layer = TPUEmbedding({"liked": FeatureSpec(movies)}, "adagrad", initializer="ones")
        >>> vectors = layer({"liked": tf.ragged.constant([[1, 2, 3], []])})
        >>> vectors["liked"].numpy().tolist()
        [[3.0, 3.0], [0.0, 0.0]]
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

        Returns:
            The vectors, in the structure of the features.

        Example:
            >>> from tpuinput import FeatureSpec, TableSpec
            >>> from tpuinput.keras import TPUEmbedding
            >>> spec = FeatureSpec(TableSpec("movies", 9, 4), sequence=True, max_length=3)
            >>> layer = TPUEmbedding({"seen": spec, "liked": spec}, None)
            >>> layer({"seen": [[1, 2], [3]]}, serving=True)["seen"].shape.as_list()
            [2, 3, 4]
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

        Log it to see the data drift towards the limits. On a TPU, call it outside `strategy.run`.

        Args:
            inputs: One replica's packed features, from `tpuinput.tf.distribute` with a plan.

        Returns:
            `{stack name: share}`. Above 1, the step was split into minibatches or lost ids, as the
            plan's `on_overflow` allows. For input that is not packed, the dict is empty.

        Example:
            >>> import tensorflow as tf
            >>> import tpuinput.tf
            >>> from tpuinput import FeatureSpec, Limits, Plan, TableSpec, Topology
            >>> from tpuinput.keras import TPUEmbedding
            >>> features, limits = {"user": FeatureSpec(TableSpec("t", 64, 8))}, {"t": Limits(8, 8)}
            >>> plan = Plan(features, Topology(1, 1, 2), global_batch_size=8, limits=limits)
            >>> data = tf.data.Dataset.from_tensors({"user": tf.range(8) * 2})
            >>> (step,) = tpuinput.tf.distribute(data, None, global_batch_size=8, plan=plan)
            >>> float(TPUEmbedding(features, None, plan=plan).use_of_limits(step)["t"])
            0.5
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
