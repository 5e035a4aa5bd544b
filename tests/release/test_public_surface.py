"""Programs and command lines that worked with the release keep working."""

import subprocess
import sys
from inspect import Parameter

import pytest
import torch

import tepals
from tepals.cli.main import build_parser
from tests.models import assert_close, tokens
from tests.release import programs, surface
from tests.release.versions import VERSIONS, join

pytestmark = pytest.mark.slow

BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def takes_every_call(new, old):
    """Whether the signature `new` binds whatever `old` did, to parameters of the same names."""

    def named(signature, kinds):
        return [name for name, each in signature.parameters.items() if each.kind in kinds]

    def required(signature):
        names = named(signature, BY_POSITION + BY_KEYWORD)
        return {name for name in names if signature.parameters[name].default is Parameter.empty}

    positions = named(old, BY_POSITION)
    return (
        named(new, BY_POSITION)[: len(positions)] == positions
        and set(named(new, BY_KEYWORD)) >= set(named(old, BY_KEYWORD))
        and required(new) <= required(old)
        and all(named(new, [kind]) for kind in VARIADIC if named(old, [kind]))
    )


def assert_compatible(new, old):
    assert old.keys() - new.keys() == set()
    callables = {name: signature for name, signature in old.items() if signature is not None}
    assert callables
    for name, signature in callables.items():
        assert new[name] is not None and takes_every_call(new[name], signature), f"{name}{signature} is {new[name]}"


def test_every_public_name_takes_the_calls_that_it_took(released):
    old = released.call(surface.names)
    assert {"tepals.DistributedBloomConfig", "tepals.client.ClientConfig"} <= old.keys()
    assert_compatible(surface.names(), old)
    assert tepals.__version__


def test_errors_keep_their_bases_and_aliases_their_classes(released):
    new = surface.ancestry()
    for name, classes in released.call(surface.ancestry).items():
        assert classes <= new[name], name


def test_every_documented_member_takes_the_calls_that_it_took(versions, steady, llama):
    join(versions, steady.address)
    old, new = (versions[name].runner(llama)(surface.members) for name in VERSIONS)
    assert_compatible(new, old)


def test_from_pretrained_takes_every_setting_and_keyword(released, current, steady, llama, local, tmp_path):
    settings = released.call(surface.default_settings) | {"initial_peers": [steady.address], "audit_rate": 0}
    keywords = {"torch_dtype": torch.float32, "dtype": "float32", "kernels": "plain", "config": None}
    keywords |= {"revision": None, "token": False, "cache_dir": tmp_path, "local_files_only": True}
    keywords |= {"low_cpu_mem_usage": True, "use_safetensors": True, "trust_remote_code": False}
    model = current.client(llama, **settings, **keywords)
    assert {name: getattr(model.config, name) for name in settings} == settings
    assert_close(programs.logits(model, tokens(1, 4)), programs.logits(local, tokens(1, 4)))


def test_every_command_takes_every_flag_that_it_took(released):
    lines = released.call(surface.command_lines)
    assert "serve --block_indices" in lines
    assert [flag for flag, samples in lines.items() if not samples] == [], "no sample value suits these flags"
    parser = build_parser()
    assert [words for samples in lines.values() for words in samples if not surface.accepted(parser, words)] == []


@pytest.mark.parametrize(
    ("module", "usage"),
    [("tepals", "tepals"), ("tepals.cli.run_server", "tepals serve"), ("tepals.cli.run_dht", "tepals bootstrap")],
)
def test_the_modules_that_ran_as_commands_still_do(module, usage):
    shown = subprocess.run([sys.executable, "-m", module, "--help"], capture_output=True, text=True, check=True)
    assert shown.stdout.startswith(f"usage: {usage} [")
