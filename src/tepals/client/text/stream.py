"""Turns tokens into text as they come. Nothing is shown that would later have to be taken back."""

from collections.abc import Collection, Iterable
from typing import Any

from tepals.client.text.prompts import special_tokens

_CONTEXT_TOKENS = 4  # decoded again before each new token, since a token's text can depend on those before it


class Detokenizer:
    """Incremental detokenizer: holds back a character until all its bytes have arrived.

    tokenizers' `DecodeStream` (0.23) cannot replace it. With a byte-fallback tokenizer such as Llama 2's, a stray byte
    token changes how the bytes before it decode, and `DecodeStream.step` then raises "Invalid prefix"; a model can
    sample such a token at any time. It also has no flush for an unfinished character, and does not take a tekken
    tokenizer, which would need a second, converted copy.
    """

    def __init__(self, tokenizer: Any, *, continuing: bool = False, spelled: Collection[str] | None = ()) -> None:
        """Special tokens are skipped, but for those `spelled`; None is all. `continuing` keeps a first space."""
        self._tokenizer, self._size = tokenizer, len(tokenizer)
        special = special_tokens(tokenizer)
        self._skipped = {token for token, text in special.items() if spelled is not None and text not in spelled}
        self._shown: list[int] = tokenizer.encode("a", add_special_tokens=False) if continuing else []
        self._held: list[int] = []

    def push(self, token: int) -> str:
        # A padded head has ids that the tokenizer lacks.
        if 0 <= token < self._size and token not in self._skipped:
            self._held.append(token)
        return "" if not self._held or self._decode(self._shown + self._held).endswith("\ufffd") else self.flush()

    def flush(self) -> str:
        text = self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]
        # The context begins where some earlier text did, and so never inside a character.
        keep = self._shown if len(self._shown) < _CONTEXT_TOKENS else []
        self._shown, self._held = keep + self._held, []
        return text

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


class Cutter:
    """Passes text on until one of some marks is complete. How the text was split makes no difference."""

    def __init__(self, marks: Iterable[str]) -> None:
        self._marks = [mark for mark in marks if mark]
        self.held = ""  # what may be the start of a mark; or, once one is found, it and all that follows
        self.found = False

    def push(self, text: str) -> str:
        self.held += text
        if self.found:
            return ""
        if ends := [(start + len(mark), start) for mark in self._marks if (start := self.held.find(mark)) >= 0]:
            self.found, cut = True, min(ends)[1]
        else:
            starts = range(len(self.held))
            cut = next((n for n in starts if any(m.startswith(self.held[n:]) for m in self._marks)), len(self.held))
        text, self.held = self.held[:cut], self.held[cut:]
        return text

    def flush(self) -> str:
        """What was held back for a mark that never came."""
        text, self.held = ("", self.held) if self.found else (self.held, "")
        return text
