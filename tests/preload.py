"""What the helper that forks test peers imports once."""

import gc

from tepals.model.triton.support import spare_a_cpu_the_import

spare_a_cpu_the_import()  # as `tepals serve` does

import peft  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import tepals.client.hf.auto
import tepals.gateway.app
import tepals.monitor.service
import tepals.server.server  # noqa: F401
import tests.swarm  # noqa: F401

get_checkpoint_conversion_mapping("llama")  # it compiles a thousand patterns
gc.freeze()  # or each peer would spend half its start on collecting among the libraries' objects
