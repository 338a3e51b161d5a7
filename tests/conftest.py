import contextlib
import functools
import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Set before any framework loads. libtpu and Google's storage clients would otherwise ask a cloud
# metadata server for their settings; child processes inherit these.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["TF_USE_LEGACY_KERAS"] = "1"  # For TensorFlow Recommenders; `keras` stays Keras 3.
# Small steps take longer to compile than to run, and many tests compile the same ones.
_COMPILED = tempfile.TemporaryDirectory(prefix="jax-programs-", ignore_cleanup_errors=True)
os.environ["JAX_COMPILATION_CACHE_DIR"] = _COMPILED.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent

# The frameworks make millions of lasting objects, which each full collection would walk again.
gc.set_threshold(50_000, 20, 100)


def pytest_runtest_logstart():
    """Frees a test's garbage before the next. Left for minutes, it can take minutes to free."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data files, which is no part of the project."""
    folder = Path(os.environ.get("TPUINPUT_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"needs the public data files; set TPUINPUT_TEST_DATA (not found: {folder})")
    return folder


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes small files span many blocks, as large ones do."""
    from tpuinput._sources import blocks
    from tpuinput._sources.parquet import source

    monkeypatch.setattr(blocks, "PIECE_BYTES", 37)
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 5)
    monkeypatch.setattr(blocks, "SEEK_POINT_ROWS", 2)
    monkeypatch.setattr(source, "_WHOLE_GROUP_BYTES", 100)


@pytest.fixture(scope="session")
def bucket_services():
    from tests.buckets.service import serving

    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind: stack.enter_context(serving(kind)))


@pytest.fixture
def gcs(bucket_services, monkeypatch):
    """A new bucket, which every client of gs:// finds, in child processes too."""
    service = bucket_services("gs")
    for name, value in service.variables.items():
        monkeypatch.setenv(name, value)
    yield service.bucket()
    assert not service.strays()


@pytest.fixture
def s3(bucket_services):
    return bucket_services("s3").bucket()


@pytest.fixture(params=["gcs", "s3"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def impatient(monkeypatch):
    """Gives up on a failing store after a moment, not after minutes."""
    from tpuinput._storage import retries

    monkeypatch.setattr(retries, "WAITS", (0.0, 0.0, 0.0, 0.0))
    monkeypatch.setattr(retries, "CLIENT_SECONDS", 0.001)
