"""It needs nothing of tests/conftest.py, so that `make gpu` can run some of these tests on a host with no hivemind."""

import pytest

from tepals.model.native import bindings
from tests import models
from tests.needs import need_program


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.save_random(tmp_path_factory.mktemp("llama"), models.llama_config())


@pytest.fixture
def restart(monkeypatch):
    """Forgets the native library, as a new process would, and sets some variables of the environment."""

    def forget(**environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        bindings._loaded.cache_clear()

    need_program("cc", "gcc")
    yield forget
    bindings._loaded.cache_clear()
