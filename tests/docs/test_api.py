"""Checks the API reference, and runs the examples in the docstrings."""

import importlib
import inspect
import re
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest

import tpuinput
from tests.conftest import ROOT
from tests.docs import api_reference, examples, public_names
from tests.docs.api_reference import Kind
from tests.processes import FRESH

ON_JAX = ("tpuinput.jax", "tpuinput.keras._keras3", "tpuinput.keras._keras_rs")


def has_example(definition):
    return bool(definition.docstring) and ">>> " in definition.docstring.value


def definitions_in(parent):
    yield parent
    for member in parent.members.values():
        if not member.is_alias:
            yield from definitions_in(member)


def shown_definitions():
    """Yields what the reference shows, each with the public name that it is shown under."""
    for one in public_names.all_names():
        for definition in (one.definition, *public_names.returned_classes(one.definition)):
            for shown in (definition, *public_names.members_of(definition)):
                yield shown, one.path


# A test's id has the public name and the defining module, so that `-k` selects by either.
SHOWN = dict(shown_definitions())
NAMES = [
    pytest.param(one.definition, id=f"{one.path}-{one.definition.path}")
    for one in public_names.all_names()
]
EXAMPLES = [
    pytest.param(one, id=f"{SHOWN.get(one, 'private')}-{one.path}")
    for one in definitions_in(public_names.modules()["tpuinput"])
    if has_example(one)
]


@pytest.fixture(scope="module")
def jax_process():
    """Emulation and Keras's backend last as long as a process does."""
    with ProcessPoolExecutor(1, FRESH, initializer=examples.start_jax) as process:
        yield process


@pytest.mark.parametrize("file", public_names.PAGES.values())
def test_the_committed_page_is_current(file):
    (module,) = (module for module, page in public_names.PAGES.items() if page == file)
    if (api_reference.FOLDER / file).read_text(encoding="utf-8") != api_reference.page(module):
        pytest.fail(f"docs/api/{file} differs from the docstrings. Run scripts/api.")


def test_the_signatures_are_those_that_python_reports():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(one.name, one.kind, one.default) for one in found]

    for one in public_names.names_in("tpuinput"):
        if public_names.is_called(one.definition):
            shown, defined = api_reference.signature(one.definition, one.name), {}
            exec(f"def {shown.removeprefix('class ')}: pass", defined)
            assert parameters(defined[one.name]) == parameters(getattr(tpuinput, one.name))


@pytest.mark.parametrize("definition", NAMES)
def test_a_public_name_has_a_summary_its_parameters_and_an_example(definition):
    described = {Kind.parameters: set(), Kind.attributes: set()}
    for section in public_names.sections_of(definition):
        if section.kind in described:
            names = (item.name.lstrip("*") for item in section.value if item.description)
            described[section.kind].update(names)
    parameters = {one.name for one in public_names.parameters_of(definition)}
    assert public_names.summary_of(definition).endswith("."), "It has no summary."
    assert not parameters - described[Kind.parameters] - described[Kind.attributes], "Undescribed."
    assert not described[Kind.parameters] - parameters, "Args lists what is not a parameter."
    assert has_example(definition), "It has no example."


@pytest.mark.parametrize("definition", EXAMPLES)
def test_example(definition, tmp_path, request):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    text, path = definition.docstring.value, definition.path
    # A reader copies the examples of the reference, so those must do their own imports.
    module = None if definition in SHOWN else definition.module.path
    place = str(definition.filepath), definition.docstring.lineno - 1
    arguments = (text, path, *place, tmp_path, module)
    if path.startswith(ON_JAX) or re.search(r">>> import (jax|keras)\b", text):
        process = request.getfixturevalue("jax_process")
        report = process.submit(examples.failures_in_jax, *arguments).result()
    else:
        if path.startswith(("tpuinput.tf", "tpuinput.keras")) or ">>> import tensorflow" in text:
            importlib.import_module("tests.tf_devices")
        report = examples.failures(*arguments)
    if report:
        pytest.fail(report, pytrace=False)
