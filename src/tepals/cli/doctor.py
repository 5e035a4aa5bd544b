"""Check this machine's versions, device, disk, clock and reachability, and say what to fix."""

import argparse

from tepals.cli import options, serve
from tepals.core.sanitize import one_line


def add_arguments(parser: options.Parser) -> None:
    options.add_node(parser)
    parser.add_argument("--device", default="auto", help="the devices to check (default: those that serve would use)")
    parser.add_argument("--cache_dir", metavar="DIR", help="where downloads are kept (default: the Hub's cache)")
    parser.tolerate_flags_of(serve.add_arguments)


def run(args: argparse.Namespace) -> int:
    node_config = options.node_config(args, "server", must_join=False)

    from tepals.server.doctor import examine

    faults = 0
    for subject, is_ok, finding in examine(args.device, args.cache_dir, node_config):
        print(f"{'ok' if is_ok else 'FIX':5}{subject:10}{one_line(finding, 2000)}", flush=True)
        faults += not is_ok
    return min(faults, 1)
