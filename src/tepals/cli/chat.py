"""Chat with a model through a swarm. With piped input, answer each line and exit."""

import argparse
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from tepals.cli import options
from tepals.cli.lifetime import STOP_SIGNALS
from tepals.core.errors import InvalidRequestError, TepalsError
from tepals.core.text import one_line, printable

if TYPE_CHECKING:
    from rich.console import Console

    from tepals.client.chat import Chat, Reply

_SAMPLING = ("temperature", "top_p", "top_k")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    options.add_peers(parser)
    parser.add_argument("--dht_prefix", metavar="NAME", help="use only the servers that have this prefix")
    add_conversation(parser)


def add_conversation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system prompt")
    add("--max_new_tokens", type=options.number(int, 1), default=512, metavar="N", help="in a reply (default: 512)")
    add("--torch_dtype", choices=options.DTYPES, default="float32", help="the precision (default: float32)")
    options.add_checkpoint(parser)
    add = parser.add_argument_group("sampling", "The defaults come from the model's generation config.").add_argument
    add("--temperature", type=options.number(float, 0, 100), metavar="T", help="0 always takes the likeliest token")
    add("--top_p", type=options.number(float, 0, 1), metavar="P", help="sample from this share of the probability")
    add("--top_k", type=options.number(int, 1), metavar="K", help="sample from this many tokens")
    add("--repetition_penalty", type=options.number(float, 0.01, 100), metavar="R", help="1 is none")
    add("--seed", type=options.number(int, 0, 2**63 - 1), metavar="N", help="makes sampling repeatable")


def run(args: argparse.Namespace) -> int:
    interrupt_on_stop_signals()
    return converse(
        args, initial_peers=args.initial_peers, swarm_key_path=args.swarm_key_path, dht_prefix=args.dht_prefix
    )


def interrupt_on_stop_signals() -> None:
    """SIGTERM and a closed terminal then clean up as Ctrl-C does."""
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def status_console() -> "Console":
    """Standard output carries only the model's words, so that it can be piped."""
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def converse(args: argparse.Namespace, **swarm: Any) -> int:
    console = status_console()
    console.print(f"Loading the embeddings and head of {one_line(args.model)}…", style="dim")
    if not args.verbose:
        logging.getLogger("tepals").setLevel(logging.WARNING)

    import torch

    from tepals.client.auto import AutoDistributedModelForCausalLM
    from tepals.client.chat import Chat, load_tokenizer
    from tepals.client.ring import format_route

    model = AutoDistributedModelForCausalLM.from_pretrained(
        args.model,
        **swarm,
        torch_dtype=args.torch_dtype,
        revision=args.revision,
        token=args.token,
        cache_dir=args.cache_dir,
    )
    manager = model.remote_blocks.sequence_manager
    try:
        tokenizer = load_tokenizer(options.checkpoint(args))
        console.print(f"Route: {format_route(manager.make_sequence())}", style="dim")
        if not tokenizer.chat_template:
            console.print("This model has no chat template, so it will continue each line.", style="dim")
        torch.seed() if args.seed is None else torch.manual_seed(args.seed)
        with closing(Chat(model, tokenizer, args.system)) as chat:
            return _answer_lines(chat, args, console)
    finally:
        manager.shutdown()


def _answer_lines(chat: "Chat", args: argparse.Namespace, console: "Console") -> int:
    interactive, sampling = sys.stdin.isatty(), _sampling(args)
    if interactive:
        console.print("Servers can read what you type. /new forgets the conversation; Ctrl-D quits.", style="dim")
    for line in _lines(interactive, console):
        if interactive and line == "/new":
            chat.turns.clear()
            continue
        try:
            reply = chat.reply(line, lambda text: print(printable(text), end="", flush=True), **sampling)
        except TepalsError as error:
            if not interactive:
                raise
            cure = "Type /new to start again" if isinstance(error, InvalidRequestError) else "The conversation is kept"
            console.print(f"\n{error}. {cure}.", style="red")
            continue
        print(flush=True)
        console.print(_summary(reply), style="dim")
    return 0


def _lines(interactive: bool, console: "Console") -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    while True:
        if interactive:
            console.print("\n" if sys.stdout.isatty() else "\n> ", end="")
        try:
            line = input("> " if interactive and sys.stdout.isatty() else "")
        except EOFError:
            console.print(end="\n" if interactive else "")
            return
        if line := line.lstrip("\ufeff").strip():
            yield line


def _sampling(args: argparse.Namespace) -> dict[str, Any]:
    chosen = {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
    if chosen:
        chosen = {"do_sample": False} if args.temperature == 0 else {"do_sample": True, **chosen}
    if args.repetition_penalty is not None:
        chosen["repetition_penalty"] = args.repetition_penalty
    return chosen | {"max_new_tokens": args.max_new_tokens}


def _summary(reply: "Reply") -> str:
    from tepals.client.ring import format_route

    parts = [
        f"{reply.tokens} tokens" + (", cut short" if reply.cut_short else ""),
        f"{reply.tokens_per_second:.1f} tokens/s" if reply.tokens_per_second else "",
        f"first after {reply.first_token_seconds:.2f} s",
        format_route(reply.route),
    ]
    return " · ".join(filter(None, parts))
