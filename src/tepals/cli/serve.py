"""Serve some of a model's blocks to a swarm."""

import argparse

from tepals.cli import options
from tepals.cli.lifetime import run_until_stopped
from tepals.core.limits import MAX_RECORD_SECONDS, PAGE_TOKENS
from tepals.server.config import ServerConfig


def _throughput(text: str) -> float | None:
    return None if text == "auto" else options.number(float, 1e-3, 1e9)(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default, add = ServerConfig(), parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("--block_indices", type=options.block_range, metavar="A:B", help="blocks A to B-1 (default: all)")
    options.add_node(parser)
    add("--new_swarm", action="store_true", help="start a swarm, instead of joining one")
    add("--dht_prefix", type=options.short_name, metavar="NAME", help="serve only clients that give the same prefix")
    add("--device", help="any torch device (default: an accelerator if there is one, else cpu)")
    add("--torch_dtype", choices=options.DTYPES, help="the precision of the blocks (default: the checkpoint's)")
    add("--kernels", choices=["auto", "plain"], help="plain turns the tuned path off (default: auto)")
    add(
        "--throughput",
        type=_throughput,
        metavar="auto|N",
        help="the tokens/s through one block to announce (default: measured)",
    )
    add(
        "--attn_cache_tokens",
        type=options.number(int, PAGE_TOKENS, 1 << 26),
        metavar="N",
        help=f"the size of the KV cache that all sessions share (default: {default.attn_cache_tokens})",
    )
    add(
        "--prefill_tokens",
        type=options.number(int, 1),
        metavar="N",
        help=f"the most prompt tokens in one pass (default: {default.prefill_tokens})",
    )
    add(
        "--update_period",
        type=options.number(float, 0.5, MAX_RECORD_SECONDS / 3),
        metavar="SECONDS",
        help=f"how often to announce (default: {default.update_period:g})",
    )
    add(
        "--stall_timeout",
        type=options.number(float, 0.1),
        metavar="SECONDS",
        help=f"end all sessions if a pass takes this long (default: {default.stall_timeout:g})",
    )
    options.add_checkpoint(parser)


def run(args: argparse.Namespace) -> int:
    node_config = options.node_config(args, must_join=not args.new_swarm)

    from tepals.server.server import Server

    server = Server(options.checkpoint(args), ServerConfig(**options.given(args, ServerConfig)), node_config)
    return run_until_stopped(server.run(), exit_with_stdin=args.exit_with_stdin)
