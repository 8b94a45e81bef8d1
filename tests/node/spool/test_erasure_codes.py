import random

import pytest

from peerloom.netflow.base.errors import UsageError
from peerloom.node.spool.erasure_codes import SECRET_BYTES, code_of, secret_of
from peerloom.node.spool.erasure_key import erasure_code, protect, recover


@pytest.mark.parametrize("size", [SECRET_BYTES, 32])
def test_a_code_survives_how_people_type_and_no_slip_passes(size):
    secret = random.Random(size).randbytes(size)
    code = code_of(secret)
    for typed in (code, f" {code.lower()}.\n", code.replace("-", "\u2013 "), code.replace("0", "o").replace("1", "l")):
        assert secret_of(typed) == secret
    text = code.replace("-", "")
    slips = {
        text[:at] + other + text[at + 1 :] for at in range(len(text)) for other in "0123456789ABCDEFGHJKMNPQRSTUVWXYZ"
    }
    slips |= {text[:at] + text[at + 1] + text[at] + text[at + 2 :] for at in range(len(text) - 1)}
    for slip in (slips | {text[1:], text + "0", ""}) - {text}:
        with pytest.raises(UsageError):
            secret_of(slip)


def test_each_player_of_each_home_has_one_code(tmp_path):
    codes = [erasure_code(tmp_path / home, player) for home in "aab" for player in (None, "ada")]
    assert (codes[:2], len(set(codes)), len(codes[0])) == (codes[2:4], 4, 29)


def test_any_flipped_bit_is_recovered_from():
    stored = protect(b"secret")
    for bit in range(8 * len(stored)):
        assert recover((int.from_bytes(stored) ^ 1 << bit).to_bytes(len(stored))) == b"secret"
