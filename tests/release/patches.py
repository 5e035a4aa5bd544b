"""Probes that reach inside the released code. Only its processes call them: the working tree's internals differ."""

import asyncio
from contextlib import suppress
from unittest.mock import Mock, patch

from huggingface_hub import constants, file_download

from tests.hub import use_hub


def trace_steps(gate):
    """Logs the peer that each step came from. While the file `gate` exists, the client gets no copy of an output."""
    from tepals.core.messages import Output, Step
    from tepals.net.link import Link
    from tepals.server.sessions import Sessions

    on_message = Sessions.on_message
    send = Link.send

    def log(sessions, link, message, tensors):
        if isinstance(message, Step):
            print(f"Step from {link.peer}", flush=True)
        on_message(sessions, link, message, tensors)

    def send_when_open(link, message, *rest):
        if isinstance(message, Output) and gate.exists():
            return asyncio.get_running_loop().call_later(0.02, send_when_open, link, message, *rest)
        return send(link, message, *rest)

    Sessions.on_message = log
    Link.send = send_when_open


def download_until_cut(hub_url, name, cache_dir):
    """Fetches a model, and stops as on Ctrl-C when a connection breaks."""
    from tepals.model.checkpoint import Checkpoint

    use_hub(hub_url)
    constants.DOWNLOAD_CHUNK_SIZE = 1024
    with patch.object(file_download.time, "sleep", Mock(side_effect=KeyboardInterrupt)), suppress(KeyboardInterrupt):
        Checkpoint(name, cache_dir=cache_dir).fetch()
