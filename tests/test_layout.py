"""The rules of the source tree that no linter holds."""

import re
from collections import Counter
from importlib import metadata

import pytest

import tpuinput
from tests.conftest import ROOT
from tpuinput._pack import _kernel
from tpuinput._plan import limits
from tpuinput._spec import specs

MOST_FILES = 12


def test_no_folder_is_long():
    folders = ("tpuinput", "tests", "scripts", "benchmarks")
    files = [path for name in folders for path in (ROOT / name).rglob("*.py")]
    sizes = Counter(path.parent for path in files if path.name != "__init__.py")
    assert not {folder: size for folder, size in sizes.items() if size > MOST_FILES}


def test_the_scripts_are_only_entry_points():
    files = [*ROOT.glob("scripts/**/*.py"), *ROOT.glob("scripts/launch_*")]
    assert len(files) == 3 and all(len(path.read_text().splitlines()) < 10 for path in files)


def test_no_two_classes_share_a_name():
    texts = (
        path.read_text() for kind in ("py", "pyi") for path in ROOT.glob(f"tpuinput/**/*.{kind}")
    )
    names = Counter(
        name for text in texts for name in re.findall(r"(?m)^ *class _?(\w+)[(:]", text)
    )
    assert names.pop("TPUEmbedding") == 2  # One for each version of Keras.
    assert names["Plan"] == 1 and not [name for name, count in names.items() if count > 1]


def test_the_kernel_and_the_plan_have_the_same_constants():
    assert (_kernel.ALIGNMENT, _kernel.NUM_BUCKETS) == (limits.ALIGNMENT, limits.NUM_BUCKETS)
    assert tuple(_kernel.Combiner.__members__) == specs.COMBINERS
    assert tuple(_kernel.Truncate.__members__) == specs.TRUNCATE_MODES
    assert tuple(_kernel.OnInvalid.__members__) == specs.INVALID_MODES


def test_the_version_is_the_installed_one():
    assert tpuinput.__version__ == metadata.version("tpuinput")


def test_a_missing_private_name_is_an_error_that_names_the_supported_versions():
    from tpuinput.tf import _compat

    with pytest.raises(ImportError, match=r"has no distribute\.values\.Gone.*TensorFlow 2\.\d+"):
        _compat.private("distribute.values", "Gone")
