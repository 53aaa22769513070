import json
import struct
import subprocess
import sys

import pytest
from click.testing import CliRunner

from rawconv.cli.main import main
from tests.objects import building
from tests.objects.building import ptx_text

PROTOTYPE = "float a, const float* x, float* y, int n"
GOOD = struct.pack("fQQi", 2, 0x7F0000001000, 0x7F0000002000, 5)


@pytest.fixture
def inspect(tmp_path):
    def run(data, *args, **options):
        (tmp_path / "object").write_bytes(data)
        return CliRunner().invoke(main, ["inspect", str(tmp_path / "object"), *args], catch_exceptions=False, **options)

    return run


def test_a_kernel_is_shown_with_its_table_and_byte_map(inspect):
    result = inspect(ptx_text("_Z1kcPKfi(.param .u8 tag, .param .u64 data, .param .u32 n) .maxntid 128"))
    assert result.stdout.split("\n", 3)[3] == (
        "k(char, float const*, int)\n"
        "  symbol _Z1kcPKfi\n"
        "  image      block\n"
        "  ptx sm_80  <= 128\n"
        "\n"
        "  offset  size  name       type          type from\n"
        "       0     1  tag        int8_t        mangled name\n"
        "       1     7  (padding)\n"
        "       8     8  data       const float*  mangled name\n"
        "      16     4  n          int           mangled name\n"
        "\n"
        "         0   1   2   3   4   5   6   7   8   9   10  11  12  13  14  15\n"
        "      0  [ta]  .   .   .   .   .   .   . [data--------------------------]\n"
        "     16  [n-------------]\n"
        "  Pass 20 bytes.\n"
    )


def test_json_lists_every_image_and_argument(inspect):
    listing = json.loads(inspect(building.bundle(), "saxpy", "--json").stdout)
    assert [(image["format"], image["target"]) for image in listing["images"]] == [
        ("hsaco", "gfx90a:xnack+"),
        ("hsaco", "gfx942"),
    ]
    (kernel,) = listing["images"][0]["kernels"]
    assert [(p["offset"], p["size"]) for p in kernel["params"] if not p["hidden"]] == building.SAXPY_LAYOUT
    assert (kernel["size"], kernel["padding"], kernel["resources"]["shared"]) == (28, [{"offset": 4, "size": 4}], 400)
    assert kernel["params"][-1]["hidden"]


def test_an_offset_that_depends_on_the_target_is_shown_as_such(inspect):
    text = ptx_text("k(.param .u32 n, .param .align 64 .b8 map[128])")
    assert "?   128  map" in inspect(text).stdout
    assert json.loads(inspect(text, "--json").stdout)["images"][0]["kernels"][0]["params"][1]["offset"] is None


def test_a_target_picks_what_its_device_would_load(inspect):
    images = json.loads(inspect(building.fatbin(), "--target", "sm_86", "--json").stdout)["images"]
    assert [image["target"] for image in images] == ["sm_80"]


def test_many_kernels_get_a_row_each_unless_asked_for_in_full(inspect):
    text = ptx_text(*(f"k{number}(.param .u32 n)" for number in range(20)))
    assert "     1      4  k19" in inspect(text).stdout
    assert [inspect(text, *args).stdout.count("Pass 4 bytes") for args in ([], ["--full"], ["k1?"])] == [0, 20, 10]


def test_a_library_overview_leaves_out_ptx_that_repeats_a_cubin(inspect, monkeypatch):
    monkeypatch.setattr("rawconv.cli.inspect._LIBRARY_BYTES", 1000)
    repeated = building.fatbin(targets=("sm_75",))
    overview = inspect(repeated)
    assert ("ptx sm_75" in overview.stdout, "is left out" in overview.stderr) == (False, True)
    assert "ptx sm_75" in inspect(repeated, "--full").stdout
    assert "ptx sm_75" in inspect(building.fatbin(targets=("sm_80",))).stdout


def test_an_unreadable_image_is_a_note(inspect):
    result = inspect(building.fatbin().replace(b"\x7fELF", b"\0ELF", 1), "--json")
    listing = json.loads(result.stdout)
    assert (result.exit_code, len(listing["images"]), len(listing["unreadable"])) == (0, 2, 1)
    assert result.stderr.startswith("unreadable: fatbin entry for sm_")


def test_buffers_prototypes_and_structs_set_the_exit_code(inspect, tmp_path):
    (tmp_path / "caller.py").write_text("import numpy\nArgs = numpy.dtype('f4,u8,u8,i4')")
    cases = [
        (["--hex", GOOD.hex(" "), "--prototype", PROTOTYPE], 0, "0x7f0000002000"),
        (["--hex", GOOD.hex() + "00000000"], 1, "error 701"),
        (["--buffer", "-", "--json"], 0, '"passed": true'),
        (["--prototype", PROTOTYPE], 0, "Nothing in the prototype looks wrong"),
        (["--prototype", "double a"], 1, "has 8 bytes in the prototype"),
        (["--struct", f"{tmp_path}/caller.py:Args"], 1, "at offset 4 in the dtype"),
    ]
    for options, code, text in cases:
        result = inspect(building.fatbin(), "saxpy", *options, input=GOOD)
        assert (result.exit_code, text in result.stdout) == (code, True), result.output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["saxpi"], "The nearest:\n  saxpy"),
        (["--hex", "00"], "has 2 kernels. Name one"),
        (["saxpy", "--hex", "0"], "pairs of hex digits"),
        (["--target", "90"], "'90' is not a target"),
        (["saxpy", "--buffer", "missing.bin"], "missing.bin: No such file"),
        (["saxpy", "--struct", "missing.py:Args"], "running missing.py failed"),
        (["saxpy", "--hex", "00", "--emit", "c"], "only one of"),
        (["--target", "gfx942"], "the other vendor's"),
        (["--emit", "c", "-o", "/missing/folder/args.h"], "cannot write"),
    ],
)
def test_bad_input_exits_with_2(inspect, args, message):
    result = inspect(building.fatbin(), *args)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_hex_dump_is_not_taken_for_the_bytes(inspect):
    floats = ptx_text("k(.param .f32 a, .param .f32 b)")
    assert inspect(floats, "--buffer", "-", input=struct.pack("ff", 0.7, 0.7)).exit_code == 0  # which spells "333?333?"
    assert "is text" in inspect(floats, "--buffer", "-", input="00000000: 3333 333f 3333 333f  333?333?\n").stderr


def test_names_cannot_drive_the_terminal(inspect):
    name = r'"[red]\e]0;x\a\nPass 9 bytes\u202e"'
    data = building.handwritten_hsaco(name, [f".name: {name}, .offset: 0, .size: 64, .value_kind: by_value"], 64)
    for args in ([], ["--json"], ["--hex", "00"], ["missing"], ["--prototype", "int n"]):
        output = inspect(data, *args, color=True).output
        assert output.replace("\n", "").isprintable()
        assert "[red]" in output
        assert "\nPass 9" not in output


def test_inspecting_imports_nothing_heavy(tmp_path):
    (tmp_path / "object").write_bytes(building.fatbin(compression="zstd"))
    command = [sys.executable, "-X", "importtime", "-m", "rawconv", "inspect", tmp_path / "object"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "zstandard" in imported
    assert imported.isdisjoint({"numpy", "rich", "yaml", "demangle", "rawconv.drivers"})
