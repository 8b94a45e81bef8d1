"""A private key in a file: 64 hexadecimal digits, which a person can print or paste into a password manager."""

from pathlib import Path

from peerloom.netflow.base.errors import UsageError


def key_file_bytes(secret: bytes) -> bytes:
    return secret.hex().encode() + b"\n"


def read_key_file(path: Path) -> bytes:
    try:
        secret = bytes.fromhex(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the key {path}: {error.strerror}") from error
    except ValueError:
        secret = b""
    if len(secret) != 32:
        raise UsageError(f"{path} is not a key: it should hold 64 hexadecimal digits")
    return secret
