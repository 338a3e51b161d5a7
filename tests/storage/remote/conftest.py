import pytest

from tests.samples import one_feature


@pytest.fixture(scope="package")
def config(tmp_path_factory):
    return one_feature(tmp_path_factory.mktemp("config"), size=2**31 - 1)
