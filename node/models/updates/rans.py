"""Entropy coding of small signed integers: interleaved rANS (Duda, 2013), with all lanes stepped at once by NumPy.

Each number has a level, which both sides know, and which picks the table of its magnitude's token. Signs and the low
bits of large magnitudes are raw. The first raw bits ride in the lanes' starting states, so a lane costs about a byte.
zstandard cannot go below a bit for each symbol, and most of these symbols are worth less.
"""

import numpy as np

from peerloom.netflow.base import wire
from peerloom.netflow.base.errors import MalformedError
from peerloom.node.models.version import Array

LEVELS = 32
MAGNITUDE_MAX = 2**15 - 1
STEPS_MAX = 2**17  # Bounds the time that decoding spends in Python.
_NUMBERS_A_LANE = 256  # Not counting zeros. Such a lane adds under a hundredth to their bytes.
_PRECISION = 12
_STATE_MIN = 1 << 16

# Magnitudes under 8 are their own token. Above that, two tokens to an octave are followed by raw bits.
_RAW_BITS = np.array([0] * 8 + [bits for bits in range(2, 14) for _ in range(2)])
_FIRST = np.concatenate([[0], np.cumsum(1 << _RAW_BITS)[:-1]])
TOKENS = len(_FIRST)
_TOKEN_OF = np.repeat(np.arange(TOKENS, dtype=np.uint8), 1 << _RAW_BITS)
# A table is sent as one byte for each token: its weight, as a float with two bits of mantissa.
_WEIGHTS = np.array([0] + [(4 + code % 4) << (code // 4) for code in range(56)])


class Coded(wire.Message, array_like=True):
    lanes: wire.Count
    words: bytes
    raw: bytes


def tokens_of(numbers: Array) -> Array:
    tokens: Array = _TOKEN_OF.take(np.abs(numbers))
    return tokens


def count_tokens(tokens: Array, levels: Array) -> Array:
    keys = levels.astype(np.intp) * TOKENS + tokens
    return np.bincount(keys.ravel(), minlength=LEVELS * TOKENS).reshape(LEVELS, TOKENS)


def raw_bit_count(counts: Array) -> int:
    return int((counts[:, 1:] * (1 + _RAW_BITS[1:])).sum())


def encode_numbers(numbers: Array, levels: Array, steps: int) -> tuple[tuple[bytes, ...], Coded]:
    """The tables and the coded numbers. Decoding takes at most `steps` turns of a Python loop."""
    tokens = tokens_of(numbers)
    tables = tuple(map(_table, count_tokens(tokens, levels)))
    frequencies, starts = _frequencies(tables)
    keys = levels.astype(np.intp) * TOKENS + tokens
    lanes = max(-(-len(numbers) // min(steps, STEPS_MAX)), int(np.count_nonzero(tokens)) // _NUMBERS_A_LANE)

    large = np.flatnonzero(tokens >= 8)
    owners, places = _bit_places(_RAW_BITS[tokens[large]])
    low_bits = (np.abs(numbers[large]) - _FIRST[tokens[large]])[owners] >> places & 1
    raw = np.packbits(np.concatenate([numbers[numbers != 0] < 0, low_bits.astype(bool)])).tobytes()
    states = _STATE_MIN + np.frombuffer(raw[: 2 * lanes].ljust(2 * lanes, b"\0"), "<u2").astype(np.int64)

    words = []
    for first in reversed(range(0, len(numbers), lanes)):
        step = keys[first : first + lanes]
        state, frequency = states[: len(step)], frequencies.take(step)
        full = np.flatnonzero(state >> 32 - _PRECISION >= frequency)
        words.append(state[full] & 0xFFFF)
        state[full] >>= 16
        quotient, remainder = np.divmod(state, frequency)
        state[:] = (quotient << _PRECISION) + remainder + starts.take(step)
    stream = np.concatenate([states >> 16, states & 0xFFFF, *reversed(words)]).astype("<u2")
    return tables, Coded(lanes, stream.tobytes(), raw[2 * lanes :])


def decode_numbers(tables: tuple[bytes, ...], coded: Coded, levels: Array) -> Array:
    count, lanes = len(levels), coded.lanes
    if not 0 < 4 * lanes <= len(coded.words) or len(coded.words) % 2 or count > lanes * STEPS_MAX:
        raise MalformedError(f"{count} numbers cannot be coded in {lanes} lanes of {len(coded.words)} bytes")
    frequencies, starts = _frequencies(tables)
    key_at = np.repeat(np.arange(LEVELS * TOKENS, dtype=np.int16), frequencies)
    words = np.frombuffer(coded.words, "<u2").astype(np.int64)
    states, position = words[:lanes] << 16 | words[lanes : 2 * lanes], 2 * lanes
    offsets = levels.astype(np.int32) << _PRECISION
    keys = np.empty(count, np.int16)
    state = states
    for first in range(0, count, lanes):
        if first + lanes > count:
            state = states[: count - first]
        slot = state & (1 << _PRECISION) - 1
        key = keys[first : first + lanes] = key_at.take(slot + offsets[first : first + lanes]).astype(np.intp)
        state >>= _PRECISION
        state *= frequencies.take(key)
        slot -= starts.take(key)
        state += slot
        low = (state < _STATE_MIN).nonzero()[0]
        following = words[position : position + len(low)]
        if len(following) != len(low):
            raise MalformedError("the coded numbers are cut short")
        state[low] = state[low] << 16 | following
        position += len(low)

    numbers = keys & TOKENS - 1
    raw = np.unpackbits(np.frombuffer(states.astype("<u2").tobytes() + coded.raw, np.uint8))
    signed = np.flatnonzero(numbers != 0)
    magnitudes = numbers[signed]
    large = np.flatnonzero(magnitudes >= 8)
    owners, places = _bit_places(_RAW_BITS[magnitudes[large]])
    if position != len(words) or len(raw) < len(signed) + len(owners):
        raise MalformedError("the coded numbers do not end where they should")
    low_bits = np.bincount(owners, raw[len(signed) : len(signed) + len(owners)] << places, len(large))
    magnitudes[large] = _FIRST[magnitudes[large]] + low_bits
    numbers[signed] = magnitudes * (1 - 2 * raw[: len(signed)].view(np.int8))
    return numbers


def _table(counts: Array) -> bytes:
    weights = counts * (min(4.0, _WEIGHTS[-1] / max(counts.max(), 1)))
    codes = 1 + np.searchsorted(np.sqrt(_WEIGHTS[1:-1] * _WEIGHTS[2:]), weights)
    return np.where(counts > 0, codes, 0).astype(np.uint8).tobytes().rstrip(b"\0")


def _frequencies(tables: tuple[bytes, ...]) -> tuple[Array, Array]:
    """Each token's share of its level's slots, and where that share starts. Integer arithmetic only."""
    joined = b"".join(table.ljust(TOKENS, b"\0") for table in tables)
    if len(tables) != LEVELS or len(joined) != LEVELS * TOKENS or max(joined) >= len(_WEIGHTS):
        raise MalformedError("the update's tables of frequencies are not valid")
    weights = _WEIGHTS[np.frombuffer(joined, np.uint8)].reshape(LEVELS, TOKENS)
    total = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    frequencies = np.maximum((weights << _PRECISION) // total, weights > 0)
    frequencies[np.arange(LEVELS), weights.argmax(axis=1)] += (1 << _PRECISION) - frequencies.sum(axis=1)
    return frequencies.ravel(), (frequencies.cumsum(axis=1) - frequencies).ravel()


def _bit_places(widths: Array) -> tuple[Array, Array]:
    """For fields of these widths laid end to end: each bit's field, and its place in it."""
    owners = np.repeat(np.arange(len(widths)), widths)
    return owners, np.arange(len(owners)) - (np.cumsum(widths) - widths)[owners]
