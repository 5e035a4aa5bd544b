"""Serve an OpenAI-style API, and a chat page, for one of a swarm's models."""

import argparse
import logging
import os
import re
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

from tepals.cli import client_options, options
from tepals.cli.lifetime import run_until_stopped
from tepals.core.errors import InvalidRequestError
from tepals.gateway.config import KEYS_VARIABLE, TOOL_FORMATS, GatewayConfig

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = GatewayConfig()
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    options.add_site(parser, port=8000)
    add("--api_key", nargs="+", metavar="KEY", help=f"callers need one of these (default: ${KEYS_VARIABLE}, or none)")
    add("--cors_origins", nargs="+", metavar="ORIGIN", help="sites whose pages may call it, or '*'")
    add("--allowed_hosts", nargs="+", metavar="NAME", help="with no key, the domain names that it answers to")
    add("--image_hosts", nargs="+", metavar="HOST", help="where it may fetch images from (default: nowhere)")
    add("--served_model_name", type=options.short_name, metavar="NAME", help="the name that callers give as `model`")
    add("--chat_template", type=options.path, metavar="FILE", help="a Jinja template, in place of the model's")
    add("--tool_format", choices=TOOL_FORMATS, help="how the model writes tool calls (default: as its template does)")
    add(
        "--max_concurrency",
        type=options.number(int, 1, 256),
        metavar="N",
        help=f"answers to generate at once (default: {default.max_concurrency})",
    )
    add(
        "--max_queue",
        type=options.number(int, 0),
        metavar="N",
        help=f"how many more may wait (default: {default.max_queue})",
    )
    client_options.add_model(parser)
    client_options.add_routing(parser)


def run(args: argparse.Namespace) -> int:
    from tepals.web.site import Site, listen, url_of

    config = replace(
        GatewayConfig(**options.given(args, GatewayConfig)), api_key=_keys(args), cors_origins=_origins(args)
    )
    template = args.chat_template and _read_template(args.chat_template)
    listener = listen(args.host, args.port)
    if not ip_address(listener.getsockname()[0]).is_loopback and not config.api_key:
        logger.warning("Anyone who can reach this port may use the gateway. To limit that, give --api_key")

    from tepals.client.text.prompts import is_tekken
    from tepals.gateway.app import make_app

    with client_options.load_completer(args, client_options.routing(args)) as completer:
        if template and is_tekken(completer.tokenizer):
            raise InvalidRequestError("A tekken tokenizer takes no template. Drop --chat_template")
        if template:
            completer.tokenizer.chat_template = template
        site = Site(make_app(completer, config.served_model_name or options.checkpoint(args).name, config))

        def drain() -> bool:
            was_draining, site.should_exit = site.should_exit, True
            return not was_draining

        logger.info("The gateway is at %s (the chat page), and its API under /v1", url_of(listener))
        return run_until_stopped(site.serve([listener]), drain)


def _keys(args: argparse.Namespace) -> list[str]:
    """The API keys. An empty one is an error, since it would leave open a gateway that was meant to be closed."""
    given = " ".join(args.api_key) if args.api_key else os.environ.get(KEYS_VARIABLE)
    if not (keys := re.findall(r"[^\s,]+", given or "")) and given is not None:
        raise InvalidRequestError(f"The API key is empty. Give one, or leave out --api_key and {KEYS_VARIABLE}")
    return keys


def _origins(args: argparse.Namespace) -> list[str]:
    origins = [origin.rstrip("/").lower() for origin in re.findall(r"[^\s,]+", " ".join(args.cors_origins or ()))]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/]+", origin):
            raise InvalidRequestError(f"{origin!r} is not an origin. One looks like https://chat.example.org")
    return origins


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidRequestError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
