"""Checks that this machine can serve. Each check describes what it found, or raises what to fix."""

import asyncio
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from tepals.core.errors import TepalsError
from tepals.core.records import REACHED
from tepals.model.faults import responds
from tepals.model.runners.triton_support import kernel_fault
from tepals.model.settings import resolve_devices
from tepals.model.sizing import room_on
from tepals.model.triton.support import predates_ampere, why_unsupported
from tepals.model.versions import untested_libraries
from tepals.net.node import Node, NodeConfig
from tepals.server.gpus import why_unusable

_LEAST_BYTES = 1 << 30


def examine(device: str, cache_dir: str | None, node_config: NodeConfig) -> Iterator[tuple[str, bool, str]]:
    """(subject, whether it is well, finding)."""
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "device": lambda: _devices(device),
        "disk": lambda: _disk(Path(cache_dir or HF_HUB_CACHE).expanduser().absolute()),
        # A throwaway identity leaves that of a running server alone.
        "network": lambda: asyncio.run(_network(replace(node_config, identity_paths=()))),
    }
    for subject, check in checks.items():
        try:
            yield subject, True, check()
        except TepalsError as error:
            yield subject, False, str(error)


def _versions() -> str:
    if untested := untested_libraries():
        raise TepalsError(f"This release was not tested with {', '.join(untested)}. Install a version in that range")
    return ", ".join(f"{name} {version(name)}" for name in ("tepals", "torch", "transformers", "hivemind"))


def _devices(names: str) -> str:
    if names.partition(":")[0] in ("auto", "cuda") and (fault := why_unusable()):
        raise TepalsError(fault)
    return "; ".join(map(_device, resolve_devices(names)))


def _device(device: torch.device) -> str:
    if not responds(device):
        raise TepalsError(f"{device} is there, but cannot compute. Reboot, or install a build of torch for this card")
    if (room := room_on(device, None)) < _LEAST_BYTES:
        raise TepalsError(f"{device} has room for only {room >> 20} MiB. Close other programs")
    return f"{device}, with room for {room / 2**30:.1f} GiB{_kernels(device) if device.type == 'cuda' else ''}"


def _kernels(device: torch.device) -> str:
    if predates_ampere(device):
        return ", on torch's own operators"
    if fault := why_unsupported(device, torch.bfloat16) or kernel_fault(device, torch.bfloat16):
        raise TepalsError(
            f"{device} would serve slowly, without our kernels: {fault}. They need the Triton that came with torch, "
            "a C compiler and Python's headers (gcc and python3-dev)"
        )
    return ", on Triton's kernels"


def _disk(cache: Path) -> str:
    existing = next(folder for folder in [cache, *cache.parents] if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise TepalsError(f"Downloads cannot be written to {cache}. Give another --cache_dir")
    if (free := shutil.disk_usage(existing).free) < _LEAST_BYTES:
        raise TepalsError(f"{cache} has only {free >> 20} MiB free. Make room, or give another --cache_dir")
    return f"{free / 2**30:.0f} GiB free in {cache}"


async def _network(config: NodeConfig) -> str:
    async with Node(config) as node:
        if not config.initial_peers:
            return "libp2p starts. Give --initial_peers to check the clock and reachability too"
        cure = ". A forwarded --port, or --map_port, would be faster" if node.nat.relays else ""
        return f"joined, and the clocks agree. {REACHED[node.nat.reached]}{cure}"
