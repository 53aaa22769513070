import pytest

import rawconv as rc
from rawconv.abi.types import Integer, Opaque, Pointer, Scalar
from rawconv.objects.formats.ptx import read_ptx
from tests.objects import building
from tests.objects.building import ptx_text

AWKWARD = b"""// .entry commented(.param .u32 x) {
.version 8.4
.target sm_90a, texmode_independent
.address_size 64
.file 1 "/src/*.entry fake() { // \xc3\xa9.cu"
/* .visible .entry hidden()
   { */
.extern .entry declared(.param .u32 n);
.func helper(.param .b32 x) { ret; }
.visible .entry bare
{ ret; }
.entry k$1(
  .param .u8 flag, // a comment, with ) and {
  .param .u64 .ptr.global.align 16 data, /* .param .u32 gone, */
  .param .align 2 .b8 half[2],
  .param .align 16 .b8 hex[0x20],
  .param .b8 octal[010],
  .param .f64 k$1_param_5,
  .param .u32 words[3]
) .maxntid 64, 2 .pragma "nounroll"; .reqnctapercluster 2
{ { ret; } }
"""


def test_awkward_but_legal_text_reads_as_ptxas_reads_it():
    image = rc.read(AWKWARD).images[0]
    assert (image.target, image.version, list(image.kernels)) == ("sm_90a", "8.4", ["bare", "k$1"])
    kernel = image.kernels["k$1"]
    assert [param.name for param in kernel.params] == ["flag", "data", "half", "hex", "octal", None, "words"]
    assert [param.type for param in kernel.params[:3]] == [Integer(1), Pointer(), Opaque(2)]
    assert kernel.params[5].type == Scalar("float64", 8)

    inputs = {"in.ptx": AWKWARD.replace(b"\xc3\xa9", b"e")}
    assembled = rc.read(building.make("ptxas", "-arch=sm_90a", "in.ptx", "-o", "out", inputs=inputs)).images[0]
    theirs = assembled.kernels["k$1"]
    assert [(p.offset, p.size) for p in kernel.params] == [(p.offset, p.size) for p in theirs.params]
    assert (kernel.max_threads, kernel.cluster) == (theirs.max_threads, theirs.cluster) == (128, (2, 1, 1))


def test_offsets_from_an_over_aligned_slot_on_are_not_guessed():
    text = ptx_text("k(.param .u64 p, .param .align 64 .b8 map[128], .param .u32 n)")
    kernel = rc.read(text).images[0].kernels["k"]
    assert [param.offset for param in kernel.params] == [0, None, None]
    assert kernel.size is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("newline", "tail"), [("\n", b""), ("\r\n", b""), ("\n", b"\0"), ("\r\n", b"\0" * 7)])
def test_encodings_read_like_clean_text(encoding, newline, tail):
    clean = building.ptx()
    assert rc.read(clean.decode().replace("\n", newline).encode(encoding) + tail).images == rc.read(clean).images


def test_a_licence_longer_than_the_sniffed_head_is_skipped():
    for comment in (b"// words\n" * 2000, b"/*" + b" words\n" * 2000 + b"*/"):
        assert list(rc.read(comment + ptx_text("k()")).images[0].kernels) == ["k"]


def test_every_cut_inside_a_kernel_is_refused():
    text = building.ptx()
    start, end = text.rindex(b".entry"), text.rindex(b"}")
    for length in range(start + 1, end, 7):
        with pytest.raises(rc.FormatError, match=r"PTX: .*line \d+"):
            rc.read(text[:length])


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        (["k(.param .u31 n)"], r"line 4: kernel k: parameter 1 .* unknown qualifier \.u31"),
        (["k(.param .u32 a, .param .align 3 .b8 b[4])"], "parameter 2 .* no power of two"),
        (["k(.param .b8 b[])"], "array length"),
        (["k(.param .b8 b[99999999999])"], "the limit is"),
        (["k(.param .u32 a,)"], "parameter 2 .* malformed"),
        (["k(.param .u32 a"], "line 4: .* malformed"),
        (["k() \x01"], "line 4 holds a character that is not ASCII"),
        (["k()", "k()"], "line 8: kernel k is defined twice"),
    ],
)
def test_malformed_kernels_are_refused_with_their_line(kernels, message):
    with pytest.raises(rc.FormatError, match=message):
        rc.read(ptx_text(*kernels))


@pytest.mark.parametrize("text", [AWKWARD, AWKWARD.replace(b"/*", b"//").replace(b"   { */", b"")])
def test_skipping_the_bodies_finds_the_same_kernels(text):
    tricky = text + b"// .entry ghost(.param .u32 x)\n.entry last(.param .u32 x) { ret; }\n"
    assert read_ptx(tricky, known_whole=True) == read_ptx(tricky)
    assert read_ptx(building.ptx(), known_whole=True) == read_ptx(building.ptx())
