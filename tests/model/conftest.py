"""Lets `make gpu` run some of these tests on a host that has no hivemind, and so without tests/conftest.py."""

import pytest

from tests import models


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.save_random(tmp_path_factory.mktemp("llama"), models.llama_config())
