import pytest

from tests.install.environments import build_checkout


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_checkout(tmp_path_factory.mktemp("wheel"))
