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
    """Looks up features: on SparseCores where there are some, else with a gather.

    This is the layer of Keras 3. With `TF_USE_LEGACY_KERAS=1`, the name gives the layer of
    tf-keras, which has a few more arguments.

    Args:
        features: Any nest of `FeatureSpec`.
        optimizer: What the SparseCores update the tables with: SGD, Adagrad, Adam or Ftrl from
            `keras.optimizers`, a name such as `"adagrad"`, or a dict of them by table name. Any
            other table is a trainable variable, which the model's optimizer updates; with only
            such tables, this may be None.
        plan: The plan that the input is packed with. On the JAX backend, it puts the tables on
            the SparseCores. Other devices look the same buffers up with Keras ops.
        per_core_batch_size: The rows of one core, for when the input's shapes do not give them.
        cleaned: Whether the specs' rules have been applied to the ids already.
        initializer: A Keras initializer, its name, or a dict of them by table name. The default is
            a truncated normal with a standard deviation of `1 / sqrt(dim)`.
        **kwargs: The arguments of any layer, such as `name`.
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
        """The plan that the layer was given, or else the one that `build` found."""
        if (plan := self.settings.plan or self._found_plan) is None:
            raise NotBuiltError(
                f'Layer "{self.name}" has no plan, since it has not been built for a batch size. '
                "Call it on a batch, or give it per_core_batch_size."
            )
        return plan

    @property
    def embedding_tables(self) -> dict[str, keras.Variable]:
        """The variables by table name. On SparseCores a stack is one, padded and sharded."""
        tables = self._built_tables()
        stacks = tables.stacked.arrays if tables.stacked else {}
        return tables.whole | {name: next(iter(parts.values())) for name, parts in stacks.items()}

    def get_embedding_tables(self) -> dict[str, Array]:
        """Returns each table as a NumPy array whose row `i` is the vector of id `i`.

        With several processes, all must call it.
        """
        return {name: self._built_tables().get(name) for name in self.settings.tables}

    def set_embedding_tables(self, tables: Mapping[str, Any]) -> None:
        """Overwrites some tables, given as `get_embedding_tables` returns them."""
        self._built_tables().set(tables)

    def build(self, input_shape: Any = None) -> None:
        """Checks the shapes, finds the plan, and creates the tables."""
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
            inputs: Ids in the structure of the features, or the pair of those and their weights;
                or a batch of `feed`, or its `"features"`; or what `pack` returned.
            weights: One weight for each id, in the same structure. A feature that is None or left
                out has weights of 1.
            serving: Whether some of the features may be left out, as for one tower of a model.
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
        own = saving.to_config(
            self.settings, optimizers.save_optimizer, keras.initializers.serialize
        )
        policy = keras.dtype_policies.serialize(self.dtype_policy)
        config = {"name": self.name, "trainable": self.trainable, "dtype": policy}
        if self.activity_regularizer is not None:
            config["activity_regularizer"] = keras.regularizers.serialize(self.activity_regularizer)
        return config | saving.as_json(own | {"format_version": 3})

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
        own, tables = self.settings.plan, self._built_tables()
        if own is None:
            raise _inputs.no_plan()
        places = {path: place for path, _, place, _ in given}
        if len(places) < len(self.settings.specs) or not all(
            map(_inputs.is_packed, places.values())
        ):
            raise ShapeError(f"Packed input needs all of {quoted(view_of(own).paths)}, unchanged.")
        plan = buffers.plan_of(given[0][2])
        if plan is None:  # From `tpuinput.tf.distribute`.
            from tpuinput.keras._shared.tf_blocks import vectors_of_blocks

            whole = {name: variable.value for name, variable in tables.whole.items()}
            return vectors_of_blocks(self.settings, given, whole)
        buffers.check_same_stacks(plan, own)
        places = {path: next(iter(place.values())) for path, place in places.items()}
        packed = places[given[0][0]]
        if "stacks" not in packed:
            raise ShapeError("The packed features have changed places. Pass them on as they come.")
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
