"""Server records for tests that need no server."""

import time

from tepals.core.records import ONLINE, ServerRecord


def record_for(peer, lifetime=100, **changes):
    now = time.time()
    fields = {"model": "m", "model_name": "m", "model_blocks": 8, "start": 0, "end": 4, "dtype": "float32"}
    fields |= {"peer": peer, "issued": now, "expires": now + lifetime, "state": ONLINE, "version": "1", "device": "cpu"}
    return ServerRecord(**fields | changes)
