"""The flags that several commands share, and the types of their values."""

import argparse
import math
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.records import MAX_NAME_LENGTH
from tepals.core.text import one_line

if TYPE_CHECKING:
    from tepals.model.checkpoint import Checkpoint
    from tepals.net.node import NodeConfig

Number = TypeVar("Number", int, float)

DTYPES = ["auto", "float32", "bfloat16", "float16"]
_EVERY_INTERFACE = "/ip4/0.0.0.0/tcp/0"


class Parser(argparse.ArgumentParser):
    """Takes each flag with `_` or `-`, and reports a mistake in one line."""

    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation that works today would break when a later release adds a similar flag.
        super().__init__(allow_abbrev=False, **kwargs)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(args and [_underscored(word) for word in args], namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)} (see {self.prog} --help)\n")


def _underscored(word: str) -> str:
    flag, equals, value = word.partition("=")
    return f"--{flag[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") and " " not in flag else word


def number(kind: type[Number], low: float, high: float = math.inf) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if low <= (value := kind(text)) <= high and math.isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        bounds = f"from {low:.10g} to {high:.10g}" if high < math.inf else f"of at least {low:.10g}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number {bounds}")

    return parse


def block_range(text: str) -> Blocks:
    start, _, end = (part.strip() for part in text.partition(":"))
    if not (start.isdecimal() and end.isdecimal() and int(start) < int(end)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range like 0:10, which means blocks 0 to 9")
    return Blocks(int(start), int(end))


def short_name(text: str) -> str:
    if not text.isprintable() or len(text.encode()) > MAX_NAME_LENGTH:
        raise argparse.ArgumentTypeError(f"it must be printable, and at most {MAX_NAME_LENGTH} bytes")
    return text


def add_peers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--initial_peers", nargs="+", metavar="ADDR", help="peers to join through (default: $TEPALS_INITIAL_PEERS)"
    )


def add_node(parser: argparse.ArgumentParser) -> None:
    add_peers(parser)
    parser.add_argument(
        "--host_maddrs", nargs="+", metavar="ADDR", help=f"where to listen (default: {_EVERY_INTERFACE}, any port)"
    )
    parser.add_argument("--announce_maddrs", nargs="+", metavar="ADDR", help="where others reach it, if elsewhere")
    parser.add_argument(
        "--identity_path", type=Path, metavar="FILE", help="a key, created if absent, that keeps the peer id the same"
    )
    parser.add_argument("--exit_with_stdin", action="store_true", help=argparse.SUPPRESS)


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--token", help="a Hub token, for gated models (default: $HF_TOKEN or your login)")
    parser.add_argument("--cache_dir", metavar="DIR", help="where downloads are kept (default: the Hub's cache)")


def node_config(args: argparse.Namespace, *, must_join: bool) -> "NodeConfig":
    from tepals.net.addresses import PEERS_VARIABLE, parse_addresses, parse_peers
    from tepals.net.node import NodeConfig

    peers = parse_peers(args.initial_peers) if args.initial_peers or not getattr(args, "new_swarm", False) else []
    if must_join and not peers:
        raise InvalidRequestError(
            f"No swarm to join: give --initial_peers or set {PEERS_VARIABLE}, or start a swarm with --new_swarm"
        )
    return NodeConfig(
        initial_peers=tuple(peers),
        host_maddrs=tuple(parse_addresses(args.host_maddrs or ()) or [_EVERY_INTERFACE]),
        announce_maddrs=tuple(parse_addresses(args.announce_maddrs or ())),
        identity_path=args.identity_path,
    )


def checkpoint(args: argparse.Namespace) -> "Checkpoint":
    from tepals.model.checkpoint import Checkpoint

    return Checkpoint(args.model, revision=args.revision, token=args.token, cache_dir=args.cache_dir)


def given(args: argparse.Namespace, settings: Any) -> dict[str, Any]:
    """The fields of a settings class that flags have set."""
    return {field.name: value for field in fields(settings) if (value := getattr(args, field.name, None)) is not None}
