"""The kernels' sources are as clang-format leaves them, and their formatting changes no fingerprint."""

import subprocess
from importlib import metadata

import pytest

from rawconv.kernels import sources
from rawconv.kernels.family import Source

FILES = sorted(path for folder in ("ptx/src", "hsaco/src") for path in (sources.ROOT / folder).rglob("*.*"))


def complaints(*paths):
    try:
        program = metadata.distribution("clang-format").locate_file("clang_format/data/bin/clang-format")
    except metadata.PackageNotFoundError:
        pytest.skip("needs clang-format, from the dev extra")
    command = [program, "--dry-run", f"--style=file:{sources.ROOT / '.clang-format'}", *paths]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_every_kernel_is_formatted():
    assert len(FILES) > 50
    assert complaints(*FILES) == "", "run: git ls-files ptx/src hsaco/src | xargs clang-format -i"


def test_bad_formatting_is_noticed(tmp_path):
    (tmp_path / "ragged.cu").write_text("int  x ;\n")
    assert "clang-formatted" in complaints(tmp_path / "ragged.cu")


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("f(a, b);", "f( a,\n  b ) ; // why", True),
        ("a = b /* why\nnot */ + c;", "a = b + c;", True),
        ("#define F(x) \\\n  x + 1", "#define F(x) x+1", True),
        ("#define F(x) x", "#define F (x) x", False),
        ("#define F 1\n+ 2", "#define F 1 + 2", False),
        ("a - -b;", "a--b;", False),
        ('asm("a b");', 'asm("a  b");', False),
        ('asm("// a");', 'asm("// b");', False),
        ("int a;", "inta;", False),
    ],
)
def test_a_digest_follows_the_tokens(first, second, same):
    digests = [sources.digest(Source("", "portable/copy.cu", "sm_80", prelude=code)) for code in (first, second)]
    assert (digests[0] == digests[1]) == same
