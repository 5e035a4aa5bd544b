"""Checks that this machine can serve. Each check describes what it found, or raises what to fix."""

import asyncio
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from tepals.core.errors import TepalsError
from tepals.model.settings import resolve_device
from tepals.model.sizing import room_on
from tepals.model.versions import untested_libraries
from tepals.net.node import Node, NodeConfig

_LEAST_BYTES = 1 << 30


def examine(device: str, cache_dir: str | None, node_config: NodeConfig) -> Iterator[tuple[str, bool, str]]:
    """(subject, whether it is well, finding)."""
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "device": lambda: _device(device),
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


def _device(name: str) -> str:
    device = resolve_device(name)
    if name == "auto" and device.type == "cpu" and shutil.which("nvidia-smi"):
        raise TepalsError(
            "NVIDIA's driver is here, but torch finds no GPU. Install torch's CUDA build, or use --device cpu"
        )
    if (room := room_on(device, None)) < _LEAST_BYTES:
        raise TepalsError(f"{device} has room for only {room >> 20} MiB. Close other programs")
    return f"{device}, with room for {room / 2**30:.1f} GiB"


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
        if node.nat.relays:
            return (
                "joined, and the clocks agree. Peers can call only through a relay; a forwarded --port would be faster"
            )
        calls = (
            "Peers can call this machine"
            if node.nat.is_reachable
            else "No peer elsewhere could try calling this machine"
        )
        return f"joined, and the clocks agree. {calls}"
