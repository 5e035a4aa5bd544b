import pytest

from tepals.model.native import bindings
from tests.needs import need_program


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
