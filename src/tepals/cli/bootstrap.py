"""Start a node that others join a swarm through. It holds no model."""

import argparse
import asyncio
import os
import shlex

from platformdirs import user_data_path

from tepals.cli import options
from tepals.cli.lifetime import run_until_stopped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_node(parser)
    parser.add_argument("--no_relay", action="store_true", help="carry no traffic for servers behind NAT")
    parser.add_argument("--use_auto_relay", action="store_true", help="use a relay itself, if it cannot be called")
    parser.add_argument(
        "--private", action="store_true", help="admit only peers that hold a key, made if there is none"
    )


def run(args: argparse.Namespace) -> int:
    from tepals.net.node import Node
    from tepals.net.swarm_key import KEY_VARIABLE, create_key_file

    if args.private and (args.swarm_key_path or KEY_VARIABLE not in os.environ):
        args.swarm_key_path = (args.swarm_key_path or user_data_path("tepals") / "swarm.key").expanduser().absolute()
        create_key_file(args.swarm_key_path)

    async def live() -> None:
        async with Node(options.node_config(args, "bootstrap", must_join=False)) as node:
            lines, key_flag = ["The bootstrap node is running."], []
            if args.swarm_key_path:
                key_flag = ["--swarm_key_path", str(args.swarm_key_path)]
                lines.append(f"The swarm is private. Copy {args.swarm_key_path} to each machine that may join.")
            elif node.config.swarm_key:
                lines.append(f"The swarm is private. Set the same {KEY_VARIABLE} on each machine that may join.")
            # Other machines cannot use a loopback address, so it is given only if there is no other.
            addresses = await node.addresses()
            public = [address for address in addresses if not address.startswith(("/ip4/127.", "/ip6/::1/"))]
            flags = shlex.join([*key_flag, "--initial_peers", *(public or addresses)])
            print(
                *lines,
                "Join it with:",
                f"  tepals serve MODEL {flags}",
                f"  tepals chat MODEL {flags}",
                sep="\n",
                flush=True,
            )
            await asyncio.Event().wait()

    return run_until_stopped(live(), exit_with_stdin=args.exit_with_stdin)
