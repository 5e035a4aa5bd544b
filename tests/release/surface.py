"""Describes the Python API and the command line of whichever version imports it, as plain data."""

import argparse
import inspect
import io
from contextlib import redirect_stderr, redirect_stdout
from operator import attrgetter

import tepals
from tepals.cli.main import build_parser
from tests.models import states

# What the release's docs/python.md and docs/fine-tuning.md list, beside the names in the package.
_MEMBERS = {
    "model": "forward generate config lm_head model.layers transformer.h transformer.word_embeddings "
    "transformer.word_embeddings_layernorm transformer.ln_f inference_session use_session active_session "
    "add_adapter load_adapter disable_adapters enable_adapters save_pretrained",
    "config": "fingerprint pads paged",
    "blocks": "__len__ __iter__ __getitem__ forward inference_session use_session active_session sequence_manager",
    "session": "step position output_ids route wrong_answers scope max_length close __enter__ __exit__",
    "manager": "make_sequence update shutdown",
    "span": "peer_id start end",
}
_SAMPLE_VALUES = ("16", "1", "0.5", "0:2", "1GiB", "127.0.0.1", "auto", "eval", "dry_run", "/dev/null")


def _signature(function):
    """Without annotations, and with None for each default."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [
            each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else None)
            for each in parameters
        ]
    )


def names():
    """The signature of each public name that users call, and None for the others."""
    found = {}
    for package in (tepals, tepals.client):
        for name in {*package.__all__, *(dir(tepals) if package is tepals else ())}:
            value = getattr(package, name)
            is_built_by_users = name in ("ClientConfig", "RemoteSequential", "RemoteSequenceManager")
            function = value if is_built_by_users else getattr(value, "from_pretrained", None)
            found[f"{package.__name__}.{name}"] = function and _signature(function)
    return found


def ancestry():
    """The names of each public error's classes, and the class that each alias stands for."""
    values = {name: getattr(tepals, name) for name in dir(tepals)}
    return {
        name: {each.__name__ for each in (value.__mro__ if name.endswith("Error") else [value])}
        for name, value in values.items()
    }


def members(model):
    """The signature of each documented method, and None for each attribute, on objects that are in use."""
    blocks = model.transformer.h
    with blocks.inference_session() as session:
        session.step(states(1, 2))
        owners = {"model": model, "config": model.config, "blocks": blocks, "session": session}
        owners |= {"manager": blocks.sequence_manager, "span": session.route[0]}
        values = {
            f"{owner}.{name}": attrgetter(name)(owners[owner]) for owner in owners for name in _MEMBERS[owner].split()
        }
    return {name: _signature(value) if inspect.isroutine(value) else None for name, value in values.items()}


def default_settings():
    return vars(tepals.ClientConfig())


def accepted(parser, words):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        try:
            parser.parse_args(words)
        except SystemExit as stop:
            return not stop.code  # as after --help
    return True


def command_lines():
    """For each flag of each command, the sample command lines that this version accepts."""
    parser = build_parser()
    (commands,) = [action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    lines = {"--version": [["--version"]]}
    for name, command in commands.items():
        start = [name, *("MODEL" for action in command._actions if not action.option_strings)]
        for action in command._actions:
            count = {0: 0, "+": 2}.get(action.nargs, 1)
            values = {(value,) * count for value in action.choices or _SAMPLE_VALUES}
            for flag in action.option_strings:
                samples = [[*start, spelling, *each] for spelling in {flag, flag.replace("_", "-")} for each in values]
                lines[f"{name} {flag}"] = [words for words in samples if accepted(parser, words)]
    return lines


def parsed(words):
    """Each setting that a command line gives, as text."""
    return {name: str(value) for name, value in vars(build_parser().parse_args(words)).items() if not callable(value)}
