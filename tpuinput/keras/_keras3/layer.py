"""The embedding layer of Keras 3."""

from collections.abc import Mapping
from typing import Any

import keras

from tpuinput._batch.id_batch import Array
from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import ShapeError, SpecError
from tpuinput.keras._keras3 import _compat, buffers, devices, optimizers
from tpuinput.keras._keras3 import inputs as _inputs
from tpuinput.keras._keras3.bits import from_bits
from tpuinput.keras._keras3.lookup import lookup_dense
from tpuinput.keras._keras3.model.wrappers import wrap_model_methods
from tpuinput.keras._keras3.tables.holder import LayerTables
from tpuinput.keras._shared import functional, saving
from tpuinput.keras._shared.masks import masks_by_lengths, safe_for_padding
from tpuinput.keras._shared.other_keras import refuse_use_by
from tpuinput.keras._shared.settings import NotBuiltError, Settings, vector_shape

_Masked = tuple[Any, Any]  # A feature's vectors, and their mask or None.


@keras.saving.register_keras_serializable(package="tpuinput")
class TPUEmbedding(keras.Layer):  # type: ignore[misc]
    """An embedding layer for Keras 3, which keeps its tables on SparseCores where there are some.

    On other devices it looks ids up with a gather, so one model runs on a laptop and on a TPU.
    With `TF_USE_LEGACY_KERAS=1`, the same name gives the layer for tf-keras.

    **Calling it.** Call `layer(ids, weights=None)`; `call` lists the forms of input. Each feature
    gives `[batch, dim]`. A sequence feature gives `[batch, max_length, dim]`, with zeros past each
    row's end. Under mixed precision the tables stay float32, and the vectors have the compute type.

    **Masks.** A sequence's vectors carry a Keras mask that follows each row's length. Our batches
    give that length under `"lengths"`. In other input, a row of dense ids with weights ends at its
    last weight that is not 0. An empty event of a history is a zero vector that is not masked.

    **Ids that break a rule.** An id outside its table, or a row over `max_length`, raises
    `BatchError` unless the spec has a rule for it. The model keeps its weights. On JAX, `fit`
    reports such plain ids a step or so late, and has treated that row as empty. Your own `jax.jit`
    and an export from JAX cannot raise, so there that row's vector is NaN.

    JAX keeps only 32 bits of an integer. The layer cleans NumPy ids before JAX sees them. A model
    refuses a larger integer in any of its input, including a generator, a `PyDataset` and a
    batch's `"sequences"`. Clean such ids with `tpuinput.to_ids`, or set `JAX_ENABLE_X64=1`.

    **Feeding a model.** `fit`, `evaluate` and `predict` of a model that holds the layer take our
    batches directly. For this, importing the class wraps some methods of Keras's models, losses,
    metrics and layers. A model without the layer behaves as before.

    | Input | JAX backend | TensorFlow backend |
    |---|---|---|
    | `tpuinput.jax.feed` | On a TPU or the emulator, in any number of processes | No |
    | `tpuinput.feed` | In one process | On one replica |
    | `tpuinput.tf.read_dataset` | As plain ids | As plain ids |
    | `tpuinput.tf.distribute`, with or without `plan=` | No | Yes |

    - A **subclassed model** gets a dict with `"features"`, `"dense"`, `"mask"` and any `"lengths"`
      and `"sequences"`. Pass `batch["features"]` to the layer unchanged, since it may hold buffers.
      Your own `train_step` gets the whole batch, and must use its `"mask"`.
    - A **functional model** has an `Input` of integers for each feature. Key the inputs by the
      features' names, or as `{"features": ids, "dense": dense, "sequences": numbers}`. An `Input`
      that gets buffers must go straight to the layer, and nowhere else. To use a column twice, list
      it under `dense` too.
    - **Labels and sample weights** come from the config. The labels are one array of
      `[batch, labels]`, so give the model one output of that width, or split them in your own
      `compute_loss`. You may map a `tf.data` dataset to `(batch, label)`, but keep the batch whole:
      only its `"mask"` tells which rows are padding.
    - **Each epoch** takes all rows. Epoch `e` of a feed has the order of `seed + e`, also after
      `BackupAndRestore`. A feed with `epochs=None` continues from one epoch to the next, so it
      needs `steps_per_epoch`. Only such a feed may be given a `state`. Its `get_state` counts the
      batches that were trained on, except under a TensorFlow strategy, which reads some ahead.
    - **Padded rows**, and rows that `where` or `on_bad_row` masks, count in no compiled loss,
      metric, `BatchNormalization` or activity regularizer. A loss or metric function must return a
      value for each row. Your own metric or `compute_loss` must use `sample_weight`, which is 0
      for these rows, and a value that you pass to `add_loss` must use the batch's `"mask"`.
    - **`predict`** leaves those rows out and keeps the input's order, so it refuses a feed that
      shuffles. With several processes, each gets the scores of all rows.

    **On SparseCores.** The layer uses them if it has a plan, the backend is JAX, and the devices
    are a TPU's or the emulator's. On a TPU it refuses the TensorFlow backend. Set a distribution
    before you create the model, with the devices in the order of `jax.devices()`, as
    `DataParallel()` has them. With several processes, call `keras.distribution.initialize` first.

    The SparseCores apply the layer's `optimizer`, and give the tables that `keras.layers.Embedding`
    would get from it, up to rounding. The one difference is that `Adam` and `Ftrl` do not change a
    row that the step does not look up. A learning-rate schedule works. If the layer's optimizer has
    the same settings as the model's, the two share one learning rate: through callbacks, saving,
    and a new `compile` that changes only the rate. Otherwise the model's optimizer has no effect on
    these tables, and its `use_ema` does not average them. Replicated tables are ordinary variables.

    These would corrupt the tables, and raise `SpecError`:

    | Refused | Do this |
    |---|---|
    | Training on plain ids | Feed packed input. Plain ids work if the tables do not train. |
    | Calling the layer twice in a training step | Call it once, and share the vectors. |
    | A trainable layer whose vectors do not reach the loss | Set its `trainable` to False. |
    | A loss that reads the layer's variables | Put the penalty on the layer's vectors. |
    | Loss scaling, as under `mixed_float16` | Use `mixed_bfloat16`. |
    | `gradient_accumulation_steps` in the model's optimizer | Leave it out. |
    | `ema_overwrite_frequency` in the model's optimizer | Leave it out. |
    | Momentum, clipping, weight decay or averaging in `optimizer`, on any device | Leave it out. |
    | Two optimizers in one stack | Put the tables in different stacks. |

    In your own training loop, the "gradient" of a stack is its new value. Pass it to a Keras
    optimizer's `stateless_apply`, and do not scale, clip or add it.

    **Saving.** `.keras` and `.weights.h5` files hold the tables by name and id, so they load on any
    backend, on a laptop, or on another slice. A file that lacks a table is refused.
    `ModelCheckpoint`, `BackupAndRestore`, `EarlyStopping` and `clone_model` work as for any layer.
    Import `TPUEmbedding` before `load_model`.

    - On another slice, the optimizers' state is loaded too. To train there, give the feed a plan
      for that slice, with the same stacks.
    - Between SparseCores and other devices, the optimizers start afresh, and Keras may warn of
      that. To serve, load with `compile=False`.
    - With several processes, all must save, each to a different path. Each file is complete, and a
      host needs the memory for it. For larger tables, use `tpuinput.jax.Save` with a Flax model.

    **Export.** `model.export(folder)` writes a SavedModel that takes plain ids, for any number of
    rows. Each feature's ids are `[rows, width]`, with a width of at least 1. To pad rows of unequal
    length, give the feature `padding_id=-1` before training, since 0 is a real id. A functional
    model's ids have the type of its `Input`s, and a subclassed model's are int32 from JAX and int64
    from TensorFlow. For a subclassed model that was fed our batches, a request is `{"features":
    ids}`, with `"dense"` if the config has such columns and `"sequences"` if the model reads them.
    Where features have weights, `"features"` is the pair `(ids, weights)`. JAX exports for the
    devices that it runs on, so load a model from a TPU on the kind of machine that will serve, and
    export there.

    Args:
        features: Any nest of `FeatureSpec`. With a plan, pass `plan.features`.
        optimizer: What the SparseCores update the tables with: `SGD`, `Adagrad`, `Adam` or `Ftrl`
            from `keras.optimizers`, a name such as `"adagrad"`, or a dict of them by table name.
            The model's optimizer updates every other table, so pass the same one to both if a
            laptop is to train as the TPU does. It may be None if no table is on SparseCores.
        plan: A plan with limits. The layer needs it to use SparseCores, and to take packed input.
            Other devices look the same buffers up with Keras ops. A plan for a TPU with no
            SparseCores gives only the batch size.
        per_core_batch_size: The rows of one core in `layer.plan`, for a layer that has no `plan`
            and whose input shapes give no batch size.
        cleaned: Whether the specs' rules have been applied to the ids already. On the TensorFlow
            backend, XLA needs it.
        initializer: A Keras initializer, its name, or a dict of them by table name. An id gets the
            same first vector on any device. The default is a truncated normal with a standard
            deviation of `1 / sqrt(dim)`.
        **kwargs: The arguments of any Keras layer, such as `name`.

    Raises:
        SpecError: SparseCores cannot apply the optimizer, the plan is for other features or has no
            limits, or the backend is neither JAX nor TensorFlow.

    Example:
        >>> import numpy as np
        >>> from tpuinput import FeatureSpec, TableSpec
        >>> from tpuinput.keras import TPUEmbedding
        >>> movies = TableSpec("movies", vocabulary_size=4, dim=2)
        >>> layer = TPUEmbedding({"liked": FeatureSpec(movies, padding_id=0)}, "adagrad")
        >>> layer.build()
        >>> layer.set_embedding_tables({"movies": [[0, 0], [1, 10], [2, 20], [3, 30]]})
        >>> vectors = layer({"liked": np.array([[1, 2], [3, 0]])})
        >>> np.array(vectors["liked"]).tolist()  # The mean of each row's vectors.
        [[1.5, 15.0], [3.0, 30.0]]
    """

    __module__ = "tpuinput.keras"  # Saved models record it.

    def __init__(
        self,
        features: Any,
        optimizer: Any,
        *,
        plan: Plan | None = None,
        per_core_batch_size: int | None = None,
        cleaned: bool = False,
        initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        refuse_use_by("tf_keras")
        devices.check_backend()
        super().__init__(**{"autocast": False, **kwargs})  # A cast would round the weights.
        if isinstance(plan, Plan) and not plan.topology.sparsecores_per_core:  # It packs nothing.
            per_core_batch_size, plan = per_core_batch_size or plan.per_core_batch_size, None
        settings = Settings(
            features=features,
            optimizer=optimizer,
            initializer=initializer,
            plan=plan,
            per_core_batch_size=per_core_batch_size,
            cleaned=cleaned,
        )
        settings.optimizers = {
            k: optimizers.table_optimizer(v) for k, v in settings.optimizers.items()
        }
        settings.initializers = {
            k: v and keras.initializers.get(v) for k, v in settings.initializers.items()
        }
        if plan is not None:
            optimizers.check_one_for_each_stack(plan, settings.optimizers)
        self.settings = settings
        self.tables: LayerTables | None = None
        self._found_plan: Plan | None = None
        # TensorFlow's XLA drops the assertions that refuse bad ids.
        self.supports_jit = _compat.BACKEND == "jax" or settings.cleaned

    @property
    def plan(self) -> Plan:
        """The plan that the layer was given, or else the one that `build` found.

        Raises:
            SpecError: The layer was given no plan, and has seen no batch size.

        Example:
            >>> from tpuinput import FeatureSpec, TableSpec
            >>> from tpuinput.keras import TPUEmbedding
            >>> layer = TPUEmbedding(FeatureSpec(TableSpec("user", 3, 2)), None, initializer="ones")
            >>> _ = layer([0, 1, 2, 2])
            >>> layer.plan.per_core_batch_size
            4
        """
        if (plan := self.settings.plan or self._found_plan) is None:
            raise NotBuiltError(
                f'Layer "{self.name}" has no plan, since it has not been built for a batch size. '
                "Call it on a batch, or give it per_core_batch_size."
            )
        return plan

    @property
    def embedding_tables(self) -> dict[str, keras.Variable]:
        """The tables' variables by name. On SparseCores each stack is one variable.

        A stack is padded and sharded, so use `get_embedding_tables` to read rows by id.

        Example:
            >>> from tpuinput import FeatureSpec, TableSpec
            >>> from tpuinput.keras import TPUEmbedding
            >>> layer = TPUEmbedding(FeatureSpec(TableSpec("user", 3, 2)), None, initializer="ones")
            >>> layer.build()
            >>> layer.embedding_tables["user"].shape
            (3, 2)
        """
        tables = self._built_tables()
        stacks = tables.stacked.arrays if tables.stacked else {}
        return tables.whole | {name: next(iter(parts.values())) for name, parts in stacks.items()}

    def get_embedding_tables(self) -> dict[str, Array]:
        """Returns each table as a NumPy array whose row `i` is the vector of id `i`.

        With several processes, all must call it.

        Returns:
            `{table name: array}`, each float32 of shape `[vocabulary_size, dim]`.

        Raises:
            SpecError: The layer is not built.

        Example:
            >>> from tpuinput import FeatureSpec, TableSpec
            >>> from tpuinput.keras import TPUEmbedding
            >>> layer = TPUEmbedding(FeatureSpec(TableSpec("user", 3, 2)), None, initializer="ones")
            >>> layer.build()
            >>> layer.get_embedding_tables()["user"].tolist()
            [[1.0, 1.0], [1.0, 1.0], [1.0, 1.0]]
        """
        return {name: self._built_tables().get(name) for name in self.settings.tables}

    def set_embedding_tables(self, tables: Mapping[str, Any]) -> None:
        """Overwrites some or all tables, and keeps the optimizer's state.

        Args:
            tables: `{table name: array}`, in which row `i` is the vector of id `i`.

        Raises:
            SpecError: The layer is not built, or has no table of that name.
            ShapeError: An array is not `[vocabulary_size, dim]`.

        Example:
            >>> from tpuinput import FeatureSpec, TableSpec
            >>> from tpuinput.keras import TPUEmbedding
            >>> layer = TPUEmbedding(FeatureSpec(TableSpec("user", 3, 2)), None, initializer="ones")
            >>> layer.build()
            >>> layer.set_embedding_tables({"user": [[1, 2], [3, 4], [5, 6]]})
            >>> layer([2]).tolist()
            [[5.0, 6.0]]
        """
        self._built_tables().set(tables)

    def build(self, input_shape: Any = None) -> None:
        """Checks the shapes, finds the plan, and creates the tables. The first call does it too.

        Args:
            input_shape: One shape for each feature, in the structure of the features. None creates
                the tables with no check.
        """
        devices.check_backend()
        found = devices.plan_for_shapes(self.settings, input_shape)
        if self.tables is None:
            stacked = devices.stacked_tables(self.settings)
            self._stacked_variables = stacked.variables if stacked else []  # Keras tracks them.
            for variable in self._stacked_variables:
                variable.trainable &= self.trainable
            self.tables, self._found_plan = LayerTables(self, self.settings, stacked), found

    def __call__(self, inputs: Any, weights: Any = None, **kwargs: Any) -> Any:
        """Calls the layer on tensors, on a batch, or on any form of ids that `to_ids` takes."""
        settings, whole = self.settings, inputs
        inputs, weights = _inputs.features_and_weights(settings, inputs, weights)
        inputs, weights = functional.traded(settings, inputs, weights)
        given = settings.matched(inputs, weights, some=bool(kwargs.get("serving")))
        refuse_use_by("tf_keras", (ids for _, _, ids, _ in given))
        given = [_inputs.as_tensors(feature, cleaned=settings.cleaned) for feature in given]
        _inputs.check_rows(given)
        paths, _, ids, gains = zip(*given, strict=True)
        if not self.built:
            is_whole = len(given) == len(settings.specs) and not kwargs.get("serving")
            self.build(settings.nested(paths, map(_inputs.shape_of, ids)) if is_whole else None)
        if any(gain is not None for gain in gains):
            kwargs["weights"] = settings.nested(paths, gains)
        vectors = super().__call__(settings.nested(paths, ids), **kwargs)
        for sequence, mask in masks_by_lengths(settings, whole, given, vectors):
            _compat.set_mask(sequence, safe_for_padding(keras.ops.convert_to_tensor(mask)))
        return vectors

    def call(self, inputs: Any, weights: Any = None, serving: bool = False) -> Any:
        """Returns each feature's vectors: `[batch, dim]`, or `[batch, max_length, dim]`.

        A sequence's vectors carry a Keras mask.

        Args:
            inputs: Ids in the structure of the features, in any form that `tpuinput.to_ids` takes,
                or the pair `(ids, weights)`. Or a batch of `feed` or `read_dataset`, that batch's
                `"features"`, or the result of `pack`.
            weights: One weight for each id, in the same structure. A feature that is None or left
                out has weights of 1.
            serving: Whether some of the features may be left out, as for one tower of a model.

        Returns:
            The vectors, in the structure of the features.

        Example:
            >>> from tpuinput import FeatureSpec, TableSpec
            >>> from tpuinput.keras import TPUEmbedding
            >>> spec = FeatureSpec(TableSpec("movies", 9, 4), sequence=True, max_length=3)
            >>> layer = TPUEmbedding({"seen": spec, "liked": spec}, None)
            >>> layer({"seen": [[1, 2], [3]]}, serving=True)["seen"].shape
            (2, 3, 4)
        """
        given = self.settings.matched(inputs, weights, some=serving)
        if any(_inputs.is_packed(ids) for _, _, ids, _ in given):
            found = self._from_buffers(given)
        else:
            found = list(map(self._from_ids, given))
        results = [keras.ops.cast(vectors, self.compute_dtype) for vectors, _ in found]
        for vectors, (_, mask) in zip(results, found, strict=True):
            _compat.set_mask(vectors, safe_for_padding(mask))
        return self.settings.nested((path for path, *_ in given), results)

    def rematerialized_call(self, layer_call: Any, *arguments: Any, **keywords: Any) -> Any:
        """Returns the call as it is. Under `RematScope` a lookup would lose its masks."""
        return layer_call

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        """Returns None: `call` gives the masks, since buffers have no shape to tell them from."""

    def compute_output_spec(self, inputs: Any, weights: Any = None, serving: bool = False) -> Any:
        """Returns symbolic tensors for the vectors."""
        given = self.settings.matched(inputs, weights, some=serving)
        shapes = (vector_shape(spec, _inputs.shape_of(ids)[0]) for _, spec, ids, _ in given)
        specs = (keras.KerasTensor(shape, self.compute_dtype) for shape in shapes)
        return self.settings.nested((path for path, *_ in given), specs)

    def get_config(self) -> dict[str, Any]:
        """Returns the layer's arguments as plain data, with a `format_version`."""
        saved = saving.to_config(
            self.settings, optimizers.save_optimizer, keras.initializers.serialize
        )
        policy = keras.dtype_policies.serialize(self.dtype_policy)
        config = {"name": self.name, "trainable": self.trainable, "dtype": policy}
        if self.activity_regularizer is not None:
            config["activity_regularizer"] = keras.regularizers.serialize(self.activity_regularizer)
        return config | saving.as_json(saved | {"format_version": 3})

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "TPUEmbedding":
        """Returns a new layer, not yet built, from what `get_config` returned."""
        if config.get("format_version") in (1, 2):
            raise SpecError(
                "tf-keras saved this layer, and this is Keras 3. Set TF_USE_LEGACY_KERAS=1 before "
                "TensorFlow is imported, and load it with tf.keras.models.load_model."
            )
        return cls(**saving.to_arguments(config, optimizers.load_optimizer))

    def get_build_config(self) -> dict[str, Any] | None:
        """Returns what tells a loaded layer to create its tables, which need no shape."""
        return {"input_shape": None} if self.built else None

    def save_own_variables(self, store: Any) -> None:
        """Writes the tables by id, so that they load on any devices."""
        if self.tables:
            self.tables.save(store)

    def load_own_variables(self, store: Any) -> None:
        """Reads what `save_own_variables` wrote."""
        if self.tables or store.keys():
            self._built_tables().load(store)

    def _built_tables(self) -> LayerTables:
        if self.tables is None:
            raise NotBuiltError(f'Layer "{self.name}" is not built yet. Call it, or call build.')
        return self.tables

    def _from_ids(self, feature: _inputs.Given) -> _Masked:
        _, spec, given, _ = feature
        if _compat.only_finds_shapes() and not _inputs.is_clean(given):
            return _zeros_for(spec, given)
        ids, weights, lengths = _inputs.clean_ids(feature, cleaned=self.settings.cleaned)
        vectors = lookup_dense(spec, self._built_tables().taker(spec.table.name), ids, weights)
        return vectors, _mask_of(spec, lengths)

    def _from_buffers(self, given: list[_inputs.Given]) -> list[_Masked]:
        layer_plan, tables = self.settings.plan, self._built_tables()
        if layer_plan is None:
            raise _inputs.no_plan()
        places = {path: place for path, _, place, _ in given}
        if len(places) < len(self.settings.specs) or not all(
            map(_inputs.is_packed, places.values())
        ):
            raise ShapeError(
                f"Packed input needs all of {quoted(view_of(layer_plan).paths)}, unchanged."
            )
        plan = buffers.plan_of(given[0][2])
        if plan is None:  # From `tpuinput.tf.distribute`.
            from tpuinput.keras._shared.tf_blocks import vectors_of_blocks

            whole = {name: variable.value for name, variable in tables.whole.items()}
            return vectors_of_blocks(self.settings, given, whole)
        buffers.check_same_stacks(plan, layer_plan)
        places = {path: next(iter(place.values())) for path, place in places.items()}
        packed = places[given[0][0]]
        if "stacks" not in packed:
            raise ShapeError(
                "The packed features were reordered. Pass them to the layer unchanged."
            )
        if tables.stacked:
            vectors = tables.stacked.look_up(plan, packed)
        else:
            vectors = buffers.lookup_buffers(plan, packed, tables.whole)
        for _, path, spec in view_of(plan).replicated:
            take = tables.taker(spec.table.name)
            ids, weights = places[path]["ids"], from_bits(places[path]["weights"])
            vectors[path] = lookup_dense(spec, take, ids, weights)
        return [
            (vectors[path], _mask_of(spec, places[path].get("lengths"))) for path, spec, *_ in given
        ]


def _mask_of(spec: Any, lengths: Any) -> Any:
    return keras.ops.arange(spec.max_length) < lengths[:, None] if spec.sequence else None


def _zeros_for(spec: Any, ids: Any) -> _Masked:
    rows = keras.ops.shape(ids)[0]
    mask = keras.ops.ones((rows, spec.max_length), "bool") if spec.sequence else None
    return keras.ops.zeros(vector_shape(spec, rows)), mask


wrap_model_methods(TPUEmbedding)
