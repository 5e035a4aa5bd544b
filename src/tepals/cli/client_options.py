"""The flags of commands that run a model through a swarm, and the loading of that model."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tepals.cli import options

if TYPE_CHECKING:
    from tepals.client.text.completion import Completer

_SECONDS = {
    "route_timeout": "how long to wait for a server of blocks that nobody holds",
    "request_timeout": "how long a live server may hold a step",
    "connect_timeout": "for one dial",
    "ban_timeout": "how long to avoid a server after its first failure",
    "min_backoff": "the first pause while waiting for servers",
    "max_backoff": "the longest such pause",
    "update_period": "how often to read the directory",
}


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--torch_dtype", choices=options.DTYPES, default="float32", help="precision (default: float32)")
    options.add_checkpoint(parser)


def add_routing(parser: argparse.ArgumentParser) -> None:
    options.add_peers(parser)
    add = parser.add_argument_group("routing", "The defaults are those of the Python API.").add_argument
    add("--dht_prefix", metavar="NAME", help="use only the servers that have this prefix")
    add("--allowed_servers", nargs="+", metavar="PEER_ID", help="use only these")
    add("--blocked_servers", nargs="+", metavar="PEER_ID", help="never use these")
    add("--active_adapter", metavar="NAME", help="an adapter that servers host")
    add("--no_quantized_servers", action="store_true", help="use only servers with no --quant_type")
    add("--no_server_to_server", action="store_true", help="carry every hop through this machine")
    add("--max_retries", type=options.number(int, 0), metavar="N", help="lost hops that one step survives")
    for name, meaning in _SECONDS.items():
        add(f"--{name}", type=options.number(float, 0), metavar="SECONDS", help=meaning)


def routing(args: argparse.Namespace) -> dict[str, Any]:
    from tepals.client.config import ClientConfig

    switches = {"allow_quantized_servers": not args.no_quantized_servers}
    return options.given(args, ClientConfig) | switches | {"use_server_to_server": not args.no_server_to_server}


@contextmanager
def joined(args: argparse.Namespace, settings: dict[str, Any]) -> Iterator["Completer"]:
    from tepals.client.auto import AutoDistributedModelForCausalLM
    from tepals.client.text.completion import Completer
    from tepals.client.text.prompts import load_processor, load_tokenizer

    hub = {"revision": args.revision, "token": args.token, "cache_dir": args.cache_dir}
    model = AutoDistributedModelForCausalLM.from_pretrained(args.model, torch_dtype=args.torch_dtype, **settings, **hub)
    try:
        tokenizer = load_tokenizer(checkpoint := options.checkpoint(args))
        yield Completer(model, tokenizer, load_processor(checkpoint, tokenizer))
    finally:
        model.remote_blocks.sequence_manager.shutdown()
