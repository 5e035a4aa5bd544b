"""`RemoteSequential`: a model's blocks as a sliceable torch module that runs in the swarm."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from tepals.client.session.session import ACTIVE, InferenceSession
from tepals.client.session.step_inputs import as_one_call, gather_inputs
from tepals.client.swarm.manager import RemoteSequenceManager
from tepals.client.training.adapters import OwnAdapter, lora_of
from tepals.client.training.autograd import NoBackward, Remote, RemoteCall
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.limits import PAGE_TOKENS
from tepals.model.states.inputs import Inputs

_FORWARD_TOKENS = 1024  # of cache that a call without a session takes at once, unless one row is longer


class RemoteSequential(nn.Module):
    """A call is a step of a session, a training pass if it needs gradients, or else a session of one step."""

    def __init__(
        self,
        config: PreTrainedConfig,
        *,
        dht: Any = None,
        sequence_manager: RemoteSequenceManager | None = None,
        start_block: int | None = None,
        end_block: int | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.sequence_manager = RemoteSequenceManager(config, dht=dht) if sequence_manager is None else sequence_manager
        self.adapter: OwnAdapter | None = None
        whole = Blocks(0, config.num_hidden_layers)
        self.blocks = Blocks(start_block or 0, whole.end if end_block is None else end_block)
        if not whole.holds(self.blocks):
            raise InvalidRequestError(f"Blocks {self.blocks} are not a non-empty part of the model's {whole}")

    def forward(
        self,
        inputs: torch.Tensor,
        prompts: torch.Tensor | None = None,
        *,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Runs a step of the active session if there is one, and otherwise whole sequences."""
        return self.run(self.active_session, inputs, prompts, attention_mask, position_ids)[-1]

    def run(
        self,
        session: InferenceSession | None,
        hidden: torch.Tensor,
        prompts: torch.Tensor | None,
        mask: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        *,
        prefix: int = 0,
        by_block: bool = False,
        keep: int | None = None,
    ) -> list[torch.Tensor]:
        """The output of the last block, or `by_block` of each. `InferenceSession.advance` explains the rest."""
        inputs = gather_inputs(hidden, mask, position_ids, prompts)
        prompts = None if inputs.prompts is None else prompts
        leaves = [hidden, prompts, *self.parameters()] if torch.is_grad_enabled() else []
        leaves = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
        if session is not None:
            outputs = session.advance(inputs, prefix=prefix, by_block=by_block, keep=keep)
            outputs = [each.to(hidden.device) for each in outputs]
            return [NoBackward.apply(each, *leaves) for each in outputs] if leaves else outputs  # type: ignore[no-untyped-call]
        inputs.check(self.config, self.blocks, 0, max_rows=torch.inf)
        if leaves and inputs.length:
            return self._run_for_gradients(inputs, hidden, prompts, by_block)
        return [each.to(hidden.device) for each in self._run_apart(inputs, by_block)]

    def inference_session(self, max_length: int | None = None) -> InferenceSession:
        """A new session. Inside its `with` block, calls to this module are its steps."""
        return InferenceSession(self.sequence_manager, max_length, blocks=self.blocks, adapter=self.adapter)

    @contextmanager
    def use_session(self, session: InferenceSession | None) -> Iterator[InferenceSession | None]:
        """Makes `session`, or none, the active one for this thread. It stays open afterwards."""
        self.check_owns(session)
        before = ACTIVE.set((*ACTIVE.get(), (self.sequence_manager, self.blocks, session)))
        try:
            yield session
        finally:
            ACTIVE.reset(before)

    @property
    def active_session(self) -> InferenceSession | None:
        ours = (entry[2] for entry in reversed(ACTIVE.get()) if entry[:2] == (self.sequence_manager, self.blocks))
        return next(ours, None)

    def check_owns(self, session: object) -> None:
        if session is None:
            return
        if not isinstance(session, InferenceSession):
            raise InvalidRequestError(f"Expected a session from inference_session(), not {type(session).__name__}")
        if (session.sequence_manager.config.fingerprint, session.blocks) != (self.config.fingerprint, self.blocks):
            raise InvalidRequestError(f"This session belongs to another model, or to blocks other than {self.blocks}")

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator["RemoteSequential"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice) -> "RemoteSequential":
        if isinstance(index, slice):
            part = self.blocks.indices[index]
        else:
            block = self.blocks.indices[operator.index(index)]
            part = range(block, block + 1)
        if part.step != 1:
            raise InvalidRequestError(f"Remote blocks run in order, so a slice cannot have a step of {part.step}")
        sliced = RemoteSequential(
            self.config, sequence_manager=self.sequence_manager, start_block=part.start, end_block=part.stop
        )
        sliced.adapter, sliced.training = self.adapter, self.training
        return sliced

    def extra_repr(self) -> str:
        return f"blocks={self.blocks}"

    def _run_apart(self, inputs: Inputs, by_block: bool) -> list[torch.Tensor]:
        """Runs a few rows at a time, each in a session of its own, so that any batch fits the servers' caches."""
        outputs = []
        for rows in torch.arange(inputs.rows).split(max(1, _FORWARD_TOKENS // max(inputs.length, PAGE_TOKENS))):
            with self.inference_session() as session:
                outputs.append(session.advance(inputs.select(rows), by_block=by_block))
        return [torch.cat(parts) for parts in zip(*outputs, strict=True)]

    def _run_for_gradients(
        self, inputs: Inputs, hidden: torch.Tensor, prompts: torch.Tensor | None, by_block: bool
    ) -> list[torch.Tensor]:
        manager, lora, outputs = self.sequence_manager, lora_of(self.adapter), []
        inputs, adapter = as_one_call(inputs, self.config, 0), manager.pin_adapter(lora)
        dropout = self.adapter.lora_config.lora_dropout if self.adapter and self.training else 0.0
        for part in self.blocks.split(len(self) if by_block else 1):
            own = inputs.for_part(part, self.blocks, hidden.detach().to("cpu", copy=True))
            own_prompts = None if prompts is None else prompts[part.start - self.blocks.start :][: len(part)]
            call = RemoteCall(manager, part, own, adapter, dropout)
            outputs.append(hidden := Remote.apply(call, hidden, own_prompts, lora and lora.weights))  # type: ignore[no-untyped-call]
        return outputs
