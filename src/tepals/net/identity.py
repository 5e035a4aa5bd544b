"""A peer's key pair, in libp2p's formats. New identities are Ed25519; RSA ones, which Petals made, work too."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import base58
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, padding, rsa
from google.protobuf.message import DecodeError

from tepals.core.errors import InvalidRequestError
from tepals.net.key_files import create_once
from tepals.net.libp2p import crypto_pb2

_RSA, _ED25519 = 0, 1
_BAD_KEY = (DecodeError, ValueError, TypeError, UnsupportedAlgorithm)
_MAX_INLINE_KEY_BYTES = 42  # libp2p puts a key this short in the peer id, and the hash of a longer one


@dataclass(frozen=True)
class Identity:
    private_key: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> "Identity":
        key = ed25519.Ed25519PrivateKey.generate()
        data = key.private_bytes_raw() + key.public_key().public_bytes_raw()
        return cls(crypto_pb2.PrivateKey(key_type=_ED25519, data=data).SerializeToString())

    @classmethod
    def at(cls, path: Path) -> "Identity":
        """The identity in a file, which is created, readable by its owner alone, if it does not exist."""
        try:
            create_once(path, cls.generate().private_key)
            identity = cls(path.read_bytes())
            identity.sign(b"")
        except OSError as error:
            raise InvalidRequestError(f"Cannot use the identity file {path}: {os.strerror(error.errno or 0)}") from None
        except _BAD_KEY:
            raise InvalidRequestError(
                f"{path} is not an Ed25519 or RSA identity. Name a new file to make one"
            ) from None
        return identity

    @cached_property
    def _key(self) -> ed25519.Ed25519PrivateKey | rsa.RSAPrivateKey:
        stored = crypto_pb2.PrivateKey.FromString(self.private_key)
        if stored.key_type == _ED25519:
            return ed25519.Ed25519PrivateKey.from_private_bytes(stored.data[:32])
        key = serialization.load_der_private_key(stored.data, password=None)
        if not isinstance(key, rsa.RSAPrivateKey):
            raise ValueError("not an RSA key")
        return key

    @cached_property
    def public_key(self) -> bytes:
        key = self._key.public_key()
        if isinstance(key, ed25519.Ed25519PublicKey):
            kind, data = _ED25519, key.public_bytes_raw()
        else:
            kind = _RSA
            data = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
        return bytes(crypto_pb2.PublicKey(key_type=kind, data=data).SerializeToString())

    @property
    def peer(self) -> str:
        return peer_of(self.public_key)

    def sign(self, data: bytes) -> bytes:
        if isinstance(self._key, ed25519.Ed25519PrivateKey):
            return self._key.sign(data)
        return self._key.sign(data, padding.PKCS1v15(), hashes.SHA256())


@contextmanager
def claim(paths: Iterable[Path]) -> Iterator[Identity]:
    """Locks the first identity that no other process is using. Two peers with one id would break each other."""
    for path in paths:
        identity = Identity.at(path)
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield identity
            return
    raise InvalidRequestError(f"Another process is using the identity {path}. Give each its own --identity_path")


def peer_of(public_key: bytes) -> str:
    """The libp2p peer id of a public key."""
    if len(public_key) <= _MAX_INLINE_KEY_BYTES:
        multihash = bytes([0x00, len(public_key)]) + public_key
    else:
        multihash = bytes([0x12, 32]) + hashlib.sha256(public_key).digest()
    return base58.b58encode(multihash).decode()


def is_peer_id(text: str) -> bool:
    """Whether it is the id of an Ed25519 or an RSA key."""
    return re.fullmatch(r"12D3KooW[1-9A-HJ-NP-Za-km-z]{44}|Qm[1-9A-HJ-NP-Za-km-z]{44}", text) is not None


def is_signed_by(public_key: bytes, signature: bytes, data: bytes) -> bool:
    try:
        stored = crypto_pb2.PublicKey.FromString(public_key)
        if stored.key_type == _ED25519:
            ed25519.Ed25519PublicKey.from_public_bytes(stored.data).verify(signature, data)
        elif isinstance(key := serialization.load_der_public_key(stored.data), rsa.RSAPublicKey):
            key.verify(signature, data, padding.PKCS1v15(), hashes.SHA256())
        else:
            return False
    except (InvalidSignature, *_BAD_KEY):
        return False
    return True
