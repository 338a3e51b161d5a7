"""Runs every check for each Keras, each style of model, and each form of input."""

import importlib
import itertools

import pytest

CHECKS = [
    *("fit", "evaluate", "predict", "summary", "get_config", "clone_model", "keras_file"),
    *("save_weights", "model_checkpoint", "backup_and_restore", "early_stopping"),
    *("mixed_precision", "export"),
]
# Each version of Keras meets both styles and both forms in every run; `--all` adds the rest.
QUICK = [
    ("tf_keras", "functional", "plain"),
    ("tf_keras", "subclassed", "packed"),
    ("jax", "subclassed", "plain"),
    ("v5p-8", "functional", "packed"),
]
EVERY = itertools.product(
    ("tf_keras", "tensorflow", "jax", "v5p-8"), ("functional", "subclassed"), ("plain", "packed")
)
CASES = [
    pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.large])
    for case in EVERY
    if (case[0], case[2]) != ("v5p-8", "plain")  # SparseCores learn only from packed input.
]


def run(check, folder, style, form, empty):
    checks, models = (
        importlib.import_module(f"{__package__}.{name}") for name in ("checks", "models")
    )
    getattr(checks, check)(models.Case(folder, style, form), empty)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("setup", "style", "form"), CASES)
def test_conforms(under, folder, setup, style, form, check, tmp_path):
    under(setup, run, check, folder, style, form, tmp_path)
