"""What the helper that forks test peers imports once."""

import gc

import transformers.models.gpt2.modeling_gpt2
import transformers.models.llama.modeling_llama  # noqa: F401

import tepals.client.auto
import tepals.gateway.app
import tepals.monitor.service
import tepals.server.server  # noqa: F401
import tests.swarm  # noqa: F401

gc.freeze()  # or each peer would spend half its start on collecting among the libraries' objects
