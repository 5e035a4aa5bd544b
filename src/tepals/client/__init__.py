"""The Python API. docs/python.md lists what is public."""

from tepals.client.config import ClientConfig
from tepals.client.manager import RemoteSequenceManager
from tepals.client.sequential import RemoteSequential
from tepals.client.session import InferenceSession

__all__ = ["ClientConfig", "InferenceSession", "RemoteSequenceManager", "RemoteSequential"]
