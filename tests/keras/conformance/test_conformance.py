"""Runs every check for each Keras, each style of model, and each form of input."""

import importlib

import pytest

CHECKS = [
    *("fit", "evaluate", "predict", "summary", "get_config", "clone_model", "keras_file"),
    *("save_weights", "model_checkpoint", "backup_and_restore", "early_stopping"),
    *("mixed_precision", "export"),
]
# Each version of Keras meets both styles and both forms in every run; `--all` adds the rest.
QUICK = {"tf_keras": ("plain", "packed"), "jax": ("plain",), "v5p-8": ("packed",), "tensorflow": ()}
CASES = [
    pytest.param(setup, style, form, marks=[] if form in QUICK[setup] else [pytest.mark.large])
    for setup in QUICK
    for style in ("functional", "subclassed")
    for form in ("plain", "packed")
    if (setup, form) != ("v5p-8", "plain")  # SparseCores learn only from packed input.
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
