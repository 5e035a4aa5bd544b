"""What a test needs of its machine. Without it the test is skipped, or in CI fails."""

import os
import shutil

import pytest


def _need(met, reason):
    if not met:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_program(name, package=None):
    _need(shutil.which(name), f"needs {name}: sudo apt-get install {package or name}")


def need_root():
    _need(os.geteuid() == 0, "needs root: sudo make test")
