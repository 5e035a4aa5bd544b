"""Makes untrusted text safe to print in a terminal or a log."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escapes control and bidirectional-override characters. Newlines and tabs stay."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int = 500) -> str:
    """A bounded, printable line, for logs and error messages."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def short_peer(peer: str) -> str:
    """Abbreviates a peer id to its end, since they all begin alike."""
    return "…" + peer[-6:]
