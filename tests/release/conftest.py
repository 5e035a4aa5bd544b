import pytest

from tests.release.versions import Release, both_versions


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    with Release(tmp_path_factory.mktemp("release")).running() as release:
        yield release


@pytest.fixture
def versions(tmp_path, release):
    with both_versions(tmp_path, release) as versions:
        yield versions


@pytest.fixture
def released(versions):
    return versions["released"]


@pytest.fixture
def current(versions):
    return versions["current"]
