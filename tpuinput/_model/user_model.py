"""--model=MODULE:NAME: finds the user's module, and calls what it names.

NAME is a class or function. It gets those of `num_outputs`, `num_dense`, `embedding_shapes`,
`sequence_shapes` and in JAX `rngs` that it has a parameter for. The model that it gives is called
on one dict, and with `training` if it takes that. The dict has "embeddings", "dense" and "mask",
and with histories "lengths" and "sequences". The model returns `[batch, num_outputs]`, or `[batch]`
for one label: a logit for a binary label, and otherwise the label itself.

A Keras layer's regularization losses are added to the loss. Values from Flax's `sow` are ignored.
"""

import contextlib
import functools
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tpuinput._console import UsageError
from tpuinput._spec.checks import quoted, suggest
from tpuinput._spec.errors import Error, ShapeError, SpecError
from tpuinput._storage.places import Place

_LIBRARY = re.compile(
    r"/(site-packages|dist-packages|tpuinput/(_train|_model|jax)|lib/python[\d.]+)/"
)

UserModel = str | Callable[..., Any]  # The text of --model, or the class or function that it names.


class ModelLocation(NamedTuple):
    folder: Path  # The entry of `sys.path` that has the module.
    module: str
    name: str


def locate(flag: str) -> ModelLocation:
    """Finds the module and runs none of it. A folder may stand before it, and .py after it."""
    if not Place.of(flag).is_local:
        raise UsageError("--model is code, which is never run from a URI. Copy it to a folder.")
    place, _, name = flag.rpartition(":")
    folder, slash, module = place.rpartition("/")
    if module.endswith(".py") and "." in (module := module.removesuffix(".py")):
        raise UsageError(f'Python cannot import "{place}", whose name has a second dot. Rename it.')
    if not name.isidentifier() or not all(module.split(".")):
        raise UsageError(f'--model must be MODULE:NAME, as in dlrm:DLRM, not "{flag}".')
    first = Path(folder + slash).expanduser().absolute()
    for root in [first] if slash else [first, *map(Path, sys.path)]:
        if module_file(root, module):
            return ModelLocation(root, module, name)
    raise SpecError(
        f"--model={flag}: there is no {module.replace('.', '/')}.py in {first}. Give its folder, "
        f"as in --model=DIR/{module}:{name}."
    )


def module_file(folder: Path, module: str) -> Path | None:
    """Returns the source of a module or a package under a folder, if it is there."""
    path = folder.joinpath(*module.split("."))
    return next(filter(os.path.isfile, (path / "__init__.py", Path(f"{path}.py"))), None)


def flag_of(model: UserModel) -> str:
    """Returns the model's name for messages."""
    if isinstance(model, str):
        return model
    return f"{model.__module__}:{getattr(model, '__name__', type(model).__name__)}"


def create(model: UserModel, arguments: Mapping[str, Any]) -> Any:
    """Calls NAME with those of the arguments that it has a parameter for."""
    factory, flag = _imported(model) if isinstance(model, str) else model, flag_of(model)
    # NNX's metaclass hides a class's signature.
    call = functools.partial(factory.__init__, None) if inspect.isclass(factory) else factory
    parameters = inspect.signature(call).parameters
    for name, parameter in parameters.items():
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_named and parameter.default is parameter.empty and name not in arguments:
            raise SpecError(
                f'--model={flag} needs "{name}", and the trainer gives only {quoted(arguments)}. '
                + ("Pass --framework=jax." if name == "rngs" else "Give that parameter a default.")
            )
    with explained(model):
        return factory(**{name: value for name, value in arguments.items() if name in parameters})


def _imported(flag: str) -> Callable[..., Any]:
    folder, module_name, name = locate(flag)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    with explained(flag):
        module = importlib.import_module(module_name)
    if Path(getattr(module, "__file__", None) or "") != module_file(folder, module_name):
        raise SpecError(f'--model={flag}: Python has another "{module_name}". Rename your file.')
    factory: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(factory):
        raise SpecError(
            f'--model={flag}: {module.__file__} has no class or function "{name}".'
            f"{suggest(name, vars(module))}"
        )
    return factory


@contextlib.contextmanager
def explained(flag: UserModel | None) -> Iterator[None]:
    """Turns a failure of the user's model into an error that shows the user's lines of it.

    A caller that passes the class itself gets Python's own traceback.
    """
    try:
        yield
    except Exception as error:
        if not (flag and isinstance(flag, str)) or isinstance(error, Error):
            raise
        folder = str(locate(flag).folder)
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename.startswith(folder)
            and not _LIBRARY.search(frame.filename, len(folder))
        ]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        raise SpecError(f"--model={flag} failed:\n{''.join(lines).rstrip()}") from error


def wrong_kind(flag: str, model: Any, expected: str) -> SpecError:
    """Returns the error for a model that the job's framework cannot train."""
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    advice = ""
    if "keras" in packages:
        advice = " It is of Keras 3. Write `import tf_keras as keras`, for --framework=tensorflow."
    elif packages & {"flax", "tf_keras"}:
        advice = f" Pass --framework={'jax' if 'flax' in packages else 'tensorflow'}."
    return SpecError(f"--model={flag} gives a {type(model).__name__}, and not {expected}.{advice}")


def check_scores(flag: str | None, scores: Any, rows: int | None, num_outputs: int) -> None:
    """Refuses all but `[rows, labels]`, or `[rows]` for one label. Others would be broadcast."""
    shape = list(getattr(scores, "shape", ()))
    has_rows = shape[:1] in ([rows], [None]) or (bool(shape) and rows is None)
    if not has_rows or shape[1:] not in ([num_outputs], *[[]] * (num_outputs == 1)):
        found = f"the shape {shape}" if hasattr(scores, "shape") else f"a {type(scores).__name__}"
        raise ShapeError(
            f"--model={flag} must return [{rows or 'batch'}, {num_outputs}], a number for each row "
            f"and label, and returns {found}."
        )


def changed_variables(flag: str | None, path: str) -> SpecError:
    """Returns the error for a checkpoint of a model whose code has changed since."""
    return SpecError(
        f'"{path}" has other variables than --model={flag} has now. Change the model back, or '
        "train it anew with another --model_dir."
    )
