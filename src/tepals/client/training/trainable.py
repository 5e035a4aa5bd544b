"""The methods of a distributed model for training: managing its LoRA adapter, and saving what was trained."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tepals.client.training.adapters import OwnAdapter
from tepals.client.training.saving import save
from tepals.core.errors import CheckpointError, InvalidRequestError
from tepals.core.sanitize import one_line
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.lora.peft_format import layers_of, read_adapter


class Trainable:
    """A mixin that overrides transformers' adapter and saving methods, which expect the blocks to be local."""

    config: Any
    base_model: Any
    layers_path: str
    remote_blocks: Any
    new_parts: tuple[str, ...] = ()  # parameters that the checkpoint lacks, such as a classifier's

    def add_adapter(self, adapter_config: Any) -> None:
        """Gives the model a new LoRA adapter, as a peft `LoraConfig` describes it. Its weights stay on this machine."""
        self._check_can_add(adapter_config)
        self._attach_adapter(OwnAdapter(adapter_config, layers_of(adapter_config, self.config)))

    def load_adapter(self, peft_model_id: str | os.PathLike[str], *, is_trainable: bool = False, **hub: Any) -> None:
        """Gives the model a saved peft adapter, from a folder or the Hub."""
        lora_config, lora, others = read_adapter(Checkpoint(os.fspath(peft_model_id), **hub), self.config)
        self._check_can_add(lora_config)
        self.load_trained(others, str(peft_model_id))
        self._attach_adapter(OwnAdapter(lora_config, lora.layers, lora.weights).requires_grad_(is_trainable))

    def disable_adapters(self) -> None:
        self._own_adapter().enabled = False

    def enable_adapters(self) -> None:
        self._own_adapter().enabled = True

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        """Does nothing: servers always recompute the blocks' activations."""

    def save_pretrained(self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **_: Any) -> None:
        """Writes what was trained. `from_pretrained` takes the folder, and peft takes the adapter in it."""
        if not (tensors := self.trained()):
            raise InvalidRequestError("Nothing of this model is trainable, and the rest is in its own checkpoint")
        if is_main_process:
            save(self, tensors, Path(save_directory).expanduser())
            # So that Trainer, when it resumes, does not warn that the frozen tensors are missing.
            names = self._module().state_dict(keep_vars=True)
            self._keys_to_ignore_on_save = [name for name in names if name not in tensors]

    def trained(self) -> dict[str, torch.Tensor]:
        """The parameters to save: those that are trainable, and any that the base checkpoint lacks."""
        added = (*self.new_parts, f"{self.layers_path}.adapter.")
        return {
            name: parameter.detach()
            for name, parameter in self._module().named_parameters()
            if parameter.requires_grad or name.startswith(added) or "prompt_embeddings." in name
        }

    def load_trained(self, tensors: Mapping[str, torch.Tensor], source: str) -> None:
        """Copies saved tensors into the parameters of the same names. `source` names their file in an error."""
        own = dict(self._module().named_parameters(remove_duplicate=False))
        for name, tensor in tensors.items():
            if name not in own or own[name].shape != tensor.shape:
                raise CheckpointError(
                    f"{source} has {one_line(name, 80)} of shape {list(tensor.shape)}, which this model lacks. "
                    "Load it with the class and num_labels that it was trained with, and a head with kernels='plain'"
                )
        self._module().load_state_dict(tensors, strict=False)

    def _module(self) -> torch.nn.Module:
        assert isinstance(self, torch.nn.Module)
        return self

    def _own_adapter(self) -> OwnAdapter:
        adapter: OwnAdapter | None = self.remote_blocks.adapter
        if adapter is None:
            raise InvalidRequestError("This model has no adapter of its own. Give it one with add_adapter")
        return adapter

    def _check_can_add(self, lora_config: Any) -> None:
        if self.remote_blocks.adapter is not None:
            raise InvalidRequestError("This model has an adapter already, and takes only one")
        heads = {"score", "classifier", *(name.partition(".")[0] for name in self.new_parts)}
        if others := set(getattr(lora_config, "modules_to_save", None) or ()) - heads:
            raise InvalidRequestError(f"modules_to_save may name only a classifier's head, and not {min(others)}")

    def _attach_adapter(self, adapter: OwnAdapter) -> None:
        self.remote_blocks.adapter = adapter.to(self.base_model.device)
