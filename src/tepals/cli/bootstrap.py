"""Start a bootstrap node, which others join a swarm through. It holds no model."""

import argparse
import asyncio
import logging
import os
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from platformdirs import user_data_path

from tepals.cli import options
from tepals.cli.config_file import write_settings
from tepals.cli.lifetime import run_until_stopped
from tepals.core.records import ONLINE

if TYPE_CHECKING:
    from tepals.net.node import Node

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_node(parser)
    add("--private", action="store_true", help="admit only peers that hold a key, made if there is none")
    add("--write_config", type=options.path, metavar="FILE", help="write the flags for joining, for other commands' -c")
    add("--no_relay", action="store_true", help="carry no traffic for servers behind NAT")
    add("--use_auto_relay", action="store_true", help="use a relay itself, if it cannot be called")
    add(
        "--refresh_period",
        type=options.number(float, 0.5),
        default=30.0,
        metavar="SECONDS",
        help="how often to read the directory, which weeds out lost peers (default: 30)",
    )


def run(args: argparse.Namespace) -> int:
    from tepals.net.addresses import parse_peers
    from tepals.net.node import Node
    from tepals.net.swarm_key import KEY_VARIABLE, create_key_file

    if args.private and (args.swarm_key_path or KEY_VARIABLE not in os.environ):
        args.swarm_key_path = (args.swarm_key_path or user_data_path("tepals") / "swarm.key").absolute()
        # A node that joins a swarm needs that swarm's key, and no new one.
        if not parse_peers(args.initial_peers) and not args.swarm_key_path.exists():
            create_key_file(args.swarm_key_path)
            logger.info("Made a new key, and so a new swarm, in %s", args.swarm_key_path)
    config = options.node_config(args, "bootstrap", must_join=False)
    config = replace(
        config,
        is_relay=not args.no_relay,
        check_reachability=args.use_auto_relay or args.map_port,
        auto_relay=args.use_auto_relay,
    )
    config = replace(config, knows_relays=not args.no_relay or args.use_auto_relay)

    async def live() -> None:
        async with Node(config) as node:
            lines = ["The bootstrap node is running."]
            key_flag = []
            if args.swarm_key_path:
                key_flag = ["--swarm_key_path", str(args.swarm_key_path)]
                lines.append(f"The swarm is private. Copy {args.swarm_key_path} to each machine that may join.")
            elif config.swarm_key:
                lines.append(f"The swarm is private. Set the same {KEY_VARIABLE} on each machine that may join.")
            # Other machines cannot use a loopback address, so it is given only if there is no other.
            addresses = await node.addresses()
            public = [address for address in addresses if not address.startswith(("/ip4/127.", "/ip6/::1/"))]
            flags = shlex.join([*key_flag, "--initial_peers", *(public or addresses)])
            if args.write_config:
                key = {"swarm_key_path": str(args.swarm_key_path)} if args.swarm_key_path else {}
                write_settings(args.write_config, {"initial_peers": public or addresses} | key)
            lines += ["Join it with:", f"  tepals serve MODEL {flags}", f"  tepals chat MODEL {flags}"]
            print(*lines, sep="\n", flush=True)
            await _log_server_count(node, args.refresh_period)

    return run_until_stopped(live())


async def _log_server_count(node: "Node", period: float) -> None:
    known = 0
    while True:
        await asyncio.sleep(period)
        if (online := sum(record.state == ONLINE for record in await node.records())) != known:
            known = online
            logger.info("Servers online: %d", online)
