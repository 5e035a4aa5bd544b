"""The C code's check of itself, built for processors and by compilers other than this machine's."""

import platform
import shutil
import subprocess

import pytest

from tepals.model.native import bindings, build
from tests.needs import need_program

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="it cross-compiles from x86")]

MAIN = '#include "library.c"\n#include <stdio.h>\nint main(void) { puts(tepals_first_fault() ?: "none"); }\n'
PACKAGES = {"cc": "gcc", "clang": "clang", "aarch64-linux-gnu-gcc": "gcc-aarch64-linux-gnu"}


def compiled(folder, command):
    compiler, *flags = command.split()
    need_program(compiler, PACKAGES[compiler])
    (source := folder / "main.c").write_text(MAIN)
    options = ["-O2", "-ffp-contract=fast", "-fopenmp-simd", "-static", f"-I{build._SOURCES}"]
    subprocess.run([compiler, *options, *flags, source, "-lm", "-o", folder / "main"], check=True, capture_output=True)
    return folder / "main"


@pytest.mark.parametrize("command", ["clang -march=native", "cc -march=native -DLANES=16"])
def test_clang_without_openmp_and_sixteen_lanes_are_right(tmp_path, command):
    assert subprocess.check_output([compiled(tmp_path, command)], text=True) == "none\n"


def test_neon_is_right(tmp_path):
    need_program("qemu-aarch64", "qemu-user")
    program = compiled(tmp_path, "aarch64-linux-gnu-gcc -march=armv8.2-a+dotprod")
    assert subprocess.check_output(["qemu-aarch64", program], text=True) == "none\n"


def test_avx512_compiles_to_vnni(tmp_path):
    """qemu cannot run it, so only a processor that has it can check its results."""
    program = compiled(tmp_path, "cc -march=icelake-server")
    assert "vpdpbusd" in subprocess.check_output(["objdump", "--disassemble", program], text=True)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("(partial, group + 1,", "(partial, group + 2,"), ("MY_PART(panel, apart)", "MY_PART(panel, 0)")],
    ids=["every row", "a lone row"],
)
def test_a_library_that_computes_wrongly_is_not_used(restart, monkeypatch, tmp_path, right, wrong):
    sources = shutil.copytree(build._SOURCES, tmp_path / "sources")
    packed = sources / "packed.h"
    packed.write_text(packed.read_text().replace(right, wrong))
    monkeypatch.setattr(build, "_SOURCES", sources)
    restart(TEPALS_CACHE=tmp_path / "cache")
    assert "the 8-bit product" in bindings.why_unavailable()
