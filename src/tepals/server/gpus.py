"""Finds out why torch cannot use a GPU that this machine has: its driver, its build of torch, or the card itself."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch

from tepals.core.sanitize import one_line

PCI_DEVICES = Path("/sys/bus/pci/devices")

_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}
_LEAST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_QUERY = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
_BUILDS = "see pytorch.org"


class Card(NamedTuple):
    name: str
    driver: int
    capability: int  # 86 for sm_86


@dataclass(frozen=True, kw_only=True)
class Build:
    """What torch was built for, and what it finds."""

    cuda: str | None = None
    hip: str | None = None
    capabilities: tuple[int, ...] = ()
    finds_gpu: bool = False

    @classmethod
    def installed(cls) -> Self:
        capabilities = tuple(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))))
        finds_gpu = torch.accelerator.is_available()
        return cls(cuda=torch.version.cuda, hip=torch.version.hip, capabilities=capabilities, finds_gpu=finds_gpu)


def why_unusable(build: Build | None = None) -> str | None:
    """The cause and its cure. None if there is no GPU, or if torch can use those that it finds."""
    build, vendors = build or Build.installed(), _vendors()
    if shutil.which(_QUERY[0]) and not (build.hip and build.finds_gpu):
        return _nvidia_fault(build)
    if build.finds_gpu:
        return None
    if "NVIDIA" in vendors:
        return "There is an NVIDIA card, but no driver. Install it, give Docker --gpus all, or use --device cpu"
    if "AMD" not in vendors:
        return None
    if not build.hip:
        return f"This torch cannot use the AMD GPU. Install its ROCm build ({_BUILDS}), or use --device cpu"
    return "torch finds no AMD GPU. Join the group render, check that ROCm supports the card, or use --device cpu"


def _nvidia_fault(build: Build) -> str | None:
    try:
        answer = subprocess.run(_QUERY, capture_output=True, text=True, errors="replace", timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        answer = str(error)
    lines = re.findall(r"(?m)^(.+), (\d+)[\d.]*, (\d+)\.(\d)$", answer)
    if not (cards := [Card(one_line(name), int(driver), int(major + minor)) for name, driver, major, minor in lines]):
        said = one_line(answer, 120)
        return None if build.finds_gpu else f"NVIDIA's driver does not answer ({said}). Reboot, or install it again"
    if not build.cuda:
        return f"This torch cannot use the {cards[0].name}. Install its CUDA build ({_BUILDS}), or use --device cpu"
    cuda = int(build.cuda.partition(".")[0])
    least = min(build.capabilities, default=75 if cuda >= 13 else 0)
    if all(card.capability < least for card in cards):
        return f"The {cards[0].name} is too old for this torch. Install its build for CUDA 12.6 ({_BUILDS})"
    if build.capabilities and all(card.capability // 10 > max(build.capabilities) // 10 for card in cards):
        return f"The {cards[0].name} is too new for this torch. Install its build for the latest CUDA ({_BUILDS})"
    if build.finds_gpu:
        return None
    if cards[0].driver < (needed := _LEAST_DRIVER.get(cuda, 0)):
        return (
            f"NVIDIA's driver is {cards[0].driver}, and this torch needs {needed} for its CUDA {build.cuda}. "
            f"Update the driver, or install torch's build for an earlier CUDA ({_BUILDS})"
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES={one_line(visible)} hides the {cards[0].name}. Unset it, or use --device cpu"
    return f"torch finds no GPU, though the driver sees a {cards[0].name}. Reboot, or use --device cpu"


def _vendors() -> set[str | None]:
    """Those of the machine's display controllers, whether or not they have drivers."""
    displays = [path.parent for path in PCI_DEVICES.glob("*/class") if path.read_text().startswith("0x03")]
    return {_VENDORS.get((display / "vendor").read_text().strip()) for display in displays}
