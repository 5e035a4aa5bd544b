"""The Python API. docs/python.md lists what is public."""

from tepals.client.config import ClientConfig
from tepals.client.session.sequential import RemoteSequential
from tepals.client.session.session import InferenceSession
from tepals.client.swarm.manager import RemoteSequenceManager

__all__ = ["ClientConfig", "InferenceSession", "RemoteSequenceManager", "RemoteSequential"]
