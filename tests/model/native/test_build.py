"""The native library is rebuilt whenever it cannot be used as it lies, and otherwise the true cause is given."""

import os
import shutil
import subprocess
import sys

import pytest

from tepals.model.native import bindings, build
from tepals.model.result_cache import cache_folder
from tests.needs import need_program, need_root

pytestmark = pytest.mark.slow

REPORT = "from tepals.model.native.bindings import why_unavailable; print(why_unavailable())"


@pytest.fixture
def cached(restart, tmp_path):
    """The library's file, in a cache folder of the test's own from which this process has loaded nothing."""
    bindings.library()
    files = list(cache_folder().glob(build._name().replace(".so", ".s*")))
    restart(TEPALS_CACHE=tmp_path / "cache")
    cache_folder().mkdir(parents=True)
    for file in files:
        shutil.copy(file, cache_folder())
    return cache_folder() / build._name()


@pytest.mark.parametrize("size", [0, 5000])
def test_a_truncated_library_is_rebuilt(cached, size):
    os.truncate(cached, size)
    assert bindings.why_unavailable() is None
    assert cached.stat().st_size > 5000


def test_an_intact_library_is_not_built_again(cached, monkeypatch):
    monkeypatch.setattr(build, "_build", lambda _: pytest.fail("it was built again"))
    assert bindings.why_unavailable() is None


def report_under_mounts(*mounts):
    """What a new process finds, with each (folder, option) mounted so in a namespace of its own."""
    need_root()
    need_program("unshare", "util-linux")
    script = "".join(f"mount --bind {each} {each} && mount -o remount,bind,{how} {each} && " for each, how in mounts)
    command = ["unshare", "--mount", "sh", "-c", script + 'exec "$0" -c "$1"', sys.executable, REPORT]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("option", ["ro", "noexec"])
def test_it_is_built_elsewhere_if_the_cache_is_read_only_or_noexec(cached, option):
    if option == "ro":
        os.truncate(cached, 0)
    assert report_under_mounts((cached.parent, option)) == "None\n"


def test_with_nowhere_to_run_it_the_folders_are_blamed_and_not_the_compiler(cached, restart, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    restart(TMPDIR=temporary)
    report = report_under_mounts((cached.parent, "noexec"), (temporary, "noexec"))
    assert str(cached.parent) in report
    assert "noexec" in report
    assert "compiler" not in report


def test_a_compiler_that_is_missing_or_fails_is_named(restart, tmp_path):
    restart(CC="no-such-compiler", TEPALS_CACHE=tmp_path)
    assert "no working C compiler" in bindings.why_unavailable()
    restart(CC="cc -lnonesuch")
    assert "cc cannot compile it" in bindings.why_unavailable()
    assert "nonesuch" in bindings.why_unavailable()
