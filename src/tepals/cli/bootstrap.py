"""Start a node that others join a swarm through. It holds no model."""

import argparse
import asyncio

from tepals.cli import options
from tepals.cli.lifetime import run_until_stopped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_node(parser)


def run(args: argparse.Namespace) -> int:
    from tepals.net.node import Node

    async def live() -> None:
        async with Node(options.node_config(args, "bootstrap", must_join=False)) as node:
            lines = [f"  --initial_peers {address}" for address in await node.addresses()]
            print("The bootstrap node is running. Servers and clients join with:", *lines, sep="\n", flush=True)
            await asyncio.Event().wait()

    return run_until_stopped(live(), exit_with_stdin=args.exit_with_stdin)
