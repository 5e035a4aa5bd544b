"""Why torch cannot use a card, told from a stand-in for nvidia-smi and for the PCI bus."""

import pytest

from tepals.server import gpus
from tepals.server.gpus import Build, why_unusable

RTX = "NVIDIA GeForce RTX 3060, 580.95.05, 8.6"
CUDA_13 = {"cuda": "13.0", "capabilities": (75, 80, 86, 90, 100, 120)}
NVIDIA, AMD, INTEL = "0x10de", "0x1002", "0x8086"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(vendor, answer):
        for slot, (kind, maker) in enumerate([("0x030000", vendor), ("0x040300", AMD)]):  # the second is for sound
            (folder := tmp_path / str(slot)).mkdir()
            (folder / "class").write_text(f"{kind}\n")
            (folder / "vendor").write_text(f"{maker}\n")
        if answer is not None:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return make


@pytest.mark.parametrize(
    ("vendor", "answer", "build", "said"),
    [
        (NVIDIA, None, Build(cuda="13.0"), "no driver. Install it"),
        (NVIDIA, "Failed to initialize NVML: Driver/library version mismatch", Build(cuda="13.0"), "mismatch). Reboot"),
        (NVIDIA, RTX, Build(), "cannot use the NVIDIA GeForce RTX 3060. Install its CUDA build"),
        (NVIDIA, RTX.replace("580", "550"), Build(cuda="13.0"), "driver is 550, and this torch needs 580"),
        (NVIDIA, "GTX 1080 Ti, 580.95, 6.1", Build(**CUDA_13, finds_gpu=True), "GTX 1080 Ti is too old"),
        (
            NVIDIA,
            "GTX 1080 Ti, 550.1, 6.1",
            Build(cuda="13.0"),
            "too old for this torch. Install its build for CUDA 12",
        ),
        (NVIDIA, "RTX 5090, 580.95, 12.0", Build(cuda="12.6", capabilities=(50, 90), finds_gpu=True), "too new"),
        (NVIDIA, RTX, Build(cuda="13.0"), "though the driver sees"),
        (AMD, None, Build(cuda="13.0"), "Install its ROCm build"),
        (AMD, None, Build(hip="7.1"), "Join the group render"),
    ],
)
def test_the_cause_is_named_with_its_cure(machine, vendor, answer, build, said):
    machine(vendor, answer)
    assert said in why_unusable(build)


@pytest.mark.parametrize(
    ("vendor", "answer", "build"),
    [
        (INTEL, None, Build()),
        (NVIDIA, f"GTX 1050, 580.95, 6.1\n{RTX}", Build(**CUDA_13, finds_gpu=True)),
        (AMD, None, Build(hip="7.1", finds_gpu=True)),
    ],
)
def test_a_machine_with_nothing_to_mend_is_left_alone(machine, vendor, answer, build):
    machine(vendor, answer)
    assert why_unusable(build) is None


def test_a_card_that_the_environment_hides_is_named(machine, monkeypatch):
    machine(NVIDIA, RTX)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES= hides" in why_unusable(Build(cuda="13.0"))
