import pytest

from tests.keras.conformance import job
from tests.keras.workers import under  # noqa: F401


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """Has the files of the conformance suite's job."""
    job.write(folder := tmp_path_factory.mktemp("job"))
    return folder
