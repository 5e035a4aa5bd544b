"""Loads distributed models. Each is the family's own transformers class, with its blocks left to the swarm."""

import os
from dataclasses import asdict, fields
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig

from tepals.client.config import ClientConfig
from tepals.client.generation import CACHE_OPTIONS
from tepals.client.manager import RemoteSequenceManager
from tepals.client.sequential import RemoteSequential
from tepals.client.shell import attach, load_shell
from tepals.core.errors import CheckpointError, InvalidRequestError
from tepals.core.text import one_line
from tepals.model.anatomy import language_model_class, skeleton
from tepals.model.checkpoint import Checkpoint
from tepals.model.families import traits_of
from tepals.model.head import tune_head
from tepals.model.pruning import resolve_dtype
from tepals.model.tuning import release_memory
from tepals.model.verify import family_of
from tepals.net.addresses import parse_peers

_HUB_KEYWORDS = {field.name for field in fields(Checkpoint)} - {"source", "max_disk_space"}
_SETTINGS = {field.name for field in fields(ClientConfig)}
# Only the parts that the client holds are ever read, only from safetensors, and no model's own code runs.
_HARMLESS = {"low_cpu_mem_usage", "use_safetensors", "trust_remote_code", "dtype", "torch_dtype"}


class AutoDistributedConfig:
    @classmethod
    def from_pretrained(cls, model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> PreTrainedConfig:
        """The model's own config, with the fingerprint of its weights and the settings of `ClientConfig`."""
        return _configure(model_name_or_path, kwargs)[1]


class AutoDistributedModel:
    @classmethod
    def from_pretrained(
        cls,
        model_name_or_path: str | os.PathLike[str],
        *,
        config: PreTrainedConfig | None = None,
        kernels: str = "auto",
        **kwargs: Any,
    ) -> Any:
        """Joins the swarm, and loads everything but the blocks. docs/python.md lists the keywords."""
        if kernels not in ("auto", "plain"):
            raise InvalidRequestError(f"kernels is {kernels!r}, but must be 'auto' or 'plain'")
        if config is not None:
            kwargs = {name: value for name, value in vars(config).items() if name in _SETTINGS} | kwargs
        checkpoint, own_config = _configure(model_name_or_path, kwargs)
        if config is not None:
            _check_unchanged(config, own_config)
        dtype = resolve_dtype(kwargs.get("dtype") or kwargs.get("torch_dtype") or torch.float32, own_config)

        manager = RemoteSequenceManager(own_config)
        manager.connection()  # a wrong address should not cost a download
        try:
            model = load_shell(cls._class(own_config), checkpoint, own_config, dtype)
            if model.can_generate():
                _load_generation_config(model, checkpoint)
                if kernels == "auto":
                    tune_head(model, checkpoint.fingerprint)
        except BaseException:
            manager.shutdown()
            raise
        manager.follow(model.config)
        attach(model, family_of(checkpoint), RemoteSequential(model.config, sequence_manager=manager))
        release_memory()
        return model

    @staticmethod
    def _class(config: PreTrainedConfig) -> Any:
        return type(skeleton(config).base_model)


class AutoDistributedModelForCausalLM(AutoDistributedModel):
    @staticmethod
    def _class(config: PreTrainedConfig) -> Any:
        return language_model_class(config)


class AutoDistributedModelForImageTextToText(AutoDistributedModel):
    @staticmethod
    def _class(config: PreTrainedConfig) -> Any:
        if not traits_of(config).sees_images:
            raise CheckpointError(
                f"Through a swarm, {config.model_type} takes only text. Use AutoDistributedModelForCausalLM"
            )
        return language_model_class(config)


def _configure(source: str | os.PathLike[str], kwargs: dict[str, Any]) -> tuple[Checkpoint, PreTrainedConfig]:
    if unknown := sorted(kwargs.keys() - _HUB_KEYWORDS - _SETTINGS - _HARMLESS):
        raise InvalidRequestError(
            f"from_pretrained cannot honour {', '.join(unknown)}. The servers decide how blocks run; "
            f"a client takes torch_dtype, {', '.join(sorted(_HUB_KEYWORDS | _SETTINGS))}"
        )
    settings = ClientConfig.pick(kwargs | {"initial_peers": parse_peers(kwargs.get("initial_peers"))})
    checkpoint = Checkpoint(os.fspath(source), **{name: kwargs[name] for name in _HUB_KEYWORDS & kwargs.keys()})
    config = checkpoint.config()
    config.update(asdict(settings) | {"pads": family_of(checkpoint).pads, "fingerprint": checkpoint.fingerprint})
    return checkpoint, config


def _check_unchanged(given: PreTrainedConfig, own: PreTrainedConfig) -> None:
    theirs, ours = given.to_dict(), own.to_dict()
    free = _SETTINGS | {"_name_or_path", "dtype", "fingerprint"}
    if changed := sorted(name for name in ours.keys() - free if theirs.get(name) != ours[name]):
        raise InvalidRequestError(
            f"config changes {', '.join(changed)}, but the servers run the checkpoint's own config"
        )


def _load_generation_config(model: Any, checkpoint: Checkpoint) -> None:
    if path := checkpoint.optional_file("generation_config.json"):
        try:
            model.generation_config = GenerationConfig.from_pretrained(path.parent)
        except (OSError, ValueError, TypeError) as error:
            raise CheckpointError(f"Cannot read {path.name} of {checkpoint.source}: {one_line(str(error))}") from None
    vars(model.generation_config).update(CACHE_OPTIONS)
