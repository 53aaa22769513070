"""Bytes to text."""

import pytest

from rawconv import text

SAMPLES = ["1 2 0", "n,c\n" + "1,64\n" * 50, "\x1b[32mconv\x1b[0m", "1,2\n" * 100_000 + "caf\xe9 \u2013 28\xd730", ""]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_every_encoding_gives_the_same_text(encoding):
    assert [text.decode(sample.encode(encoding)) for sample in SAMPLES] == SAMPLES


def test_stray_bytes_leave_the_rest_readable():
    assert text.decode(b"\xef\xbb\xbfcaf\xe9") == "caf\xe9"
    assert text.decode(b".version 8.0 // \x81\xff\n\0\0") == ".version 8.0 // \x81\xff\n\0\0"
    assert text.from_c(b"gfx\xff\0rest") == "gfx\ufffd"
