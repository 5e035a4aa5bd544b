"""`RemoteSequential`: a model's blocks as a sliceable torch module that runs in the swarm."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedConfig

from tepals.client.manager import RemoteSequenceManager
from tepals.client.session import ACTIVE, InferenceSession, gather_inputs
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.limits import PAGE_TOKENS

_FORWARD_TOKENS = 1024  # of cache that a call without a session takes at once, unless one row is longer


class _NoBackward(torch.autograd.Function):
    """Without it, a backward pass would stop at the remote blocks and say nothing."""

    @staticmethod
    def forward(ctx: Any, outputs: torch.Tensor, *inputs: torch.Tensor | None) -> torch.Tensor:
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise InvalidRequestError("This release cannot send gradients through remote blocks")


class RemoteSequential(nn.Module):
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
        """A step of the active session if there is one, and otherwise a pass over whole sequences."""
        return self.run(self.active_session, inputs, prompts, attention_mask, position_ids)

    def run(
        self,
        session: InferenceSession | None,
        hidden: torch.Tensor,
        prompts: torch.Tensor | None,
        mask: torch.Tensor | None,
        position_ids: torch.Tensor | None,
    ) -> torch.Tensor:
        if session is None:
            outputs = self._run_apart(hidden, prompts, mask, position_ids)
        else:
            outputs = session.step(hidden, prompts, attention_mask=mask, position_ids=position_ids)
        if torch.is_grad_enabled() and (hidden.requires_grad or (prompts is not None and prompts.requires_grad)):
            outputs = _NoBackward.apply(outputs, hidden, prompts)  # type: ignore[no-untyped-call]
        return outputs

    def inference_session(self, max_length: int | None = None) -> InferenceSession:
        """A new session. Inside its `with` block, calls to this module are its steps."""
        return InferenceSession(self.sequence_manager, max_length, blocks=self.blocks)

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
        return RemoteSequential(
            self.config, sequence_manager=self.sequence_manager, start_block=part.start, end_block=part.stop
        )

    def extra_repr(self) -> str:
        return f"blocks={self.blocks}"

    def _run_apart(self, hidden: torch.Tensor, prompts: Any, mask: Any, position_ids: Any) -> torch.Tensor:
        """A few rows at a time, so that a batch of any size fits the servers' caches."""
        inputs = gather_inputs(hidden, mask, position_ids, prompts)
        inputs.check(self.config, self.blocks, 0, max_rows=torch.inf)
        outputs = []
        for rows in torch.arange(inputs.rows).split(max(1, _FORWARD_TOKENS // max(inputs.length, PAGE_TOKENS))):
            part = inputs.select(rows)
            with self.inference_session() as session:
                outputs.append(
                    session.step(part.hidden, part.prompts, attention_mask=part.mask, position_ids=part.position_ids)
                )
        return torch.cat(outputs).to(hidden.device)
