"""Commands for people to copy. Their names come from strangers, so each is checked or quoted."""

import json
import re
import shlex
from dataclasses import dataclass

from tepals.monitor.schema import Commands, Model

_KEY_FILE = "swarm.key"


def is_plain_name(name: str) -> bool:
    """Whether it could name a repository or a revision, and could be neither a flag nor a path outside."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*){0,2}", name, re.ASCII) is not None


@dataclass(frozen=True)
class Invitation:
    """How a newcomer gets into the swarm."""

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
