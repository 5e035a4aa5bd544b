"""The commands that the monitor shows for people to copy. Model names are untrusted, so each is checked or quoted."""

import json
import re
import shlex
from dataclasses import dataclass

from tepals.monitor.schema import Commands, Model

_KEY_FILE = "swarm.key"


def is_plain_name(name: str) -> bool:
    """Whether `name` looks like a repository or a revision, and cannot be read as a flag or a path traversal."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*){0,2}", name, re.ASCII) is not None


@dataclass(frozen=True)
class JoinInfo:
    """What a newcomer needs to join the swarm: its initial peers, and whether it takes a key."""

    peers: tuple[str, ...]
    private: bool

    def flags(self) -> list[str]:
        return [*(["--swarm_key_path", _KEY_FILE] if self.private else []), "--initial_peers", *self.peers]

    def commands(self, model: Model) -> Commands:
        source = model.repository or f"/path/to/{model.name if is_plain_name(model.name) else 'model'}"
        options = {"revision": model.revision, "dht_prefix": model.dht_prefix}
        words = shlex.join([source, *(f"--{name}={value}" for name, value in options.items() if value), *self.flags()])
        keywords = options | {"swarm_key_path": self.private and _KEY_FILE, "initial_peers": self.peers}
        arguments = [json.dumps(source)]
        arguments += [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in keywords.items() if value]
        python = "\n".join(
            [
                "from tepals import AutoDistributedModelForCausalLM\n",
                "model = AutoDistributedModelForCausalLM.from_pretrained(",
                *(f"    {argument}," for argument in arguments),
                ")",
            ]
        )
        return Commands(serve=f"tepals serve {words}", chat=f"tepals chat {words}", python=python)
