"""Reading problems as people write them."""

import dataclasses

import pytest

import rawconv as rc
from rawconv.problems.notations import reading

WANTED = rc.ConvProblem(8, 16, 32, (28, 30), (3, 5), (2, 1), 1, (1, 2), dtype="fp16")
FLAGS = "-n 8 -c 16 -H 28 -W 30 -k 32 -y 3 -x 5 -p 1 -q 2 -u 2 -v 1"
LINE = f"MIOpenDriver convfp16 {FLAGS} -m conv -g 1 -F 1 -t 1"
LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/"
CSV = "name,n,c,k,size,filter,stride,padding\nfirst,8,16,32,28x30,3x5,2x1,1x2\n"
OBJECT = '{"n": 8, "c": 16, "k": 32, "size": [28, 30], "filter": [3, 5], "stride": [2, 1], "pad_left": [1, 2]}'


@pytest.fixture
def read(tmp_path):
    def read(content, **overrides):
        path = tmp_path / "problems.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return reading.read([str(path)], overrides)

    return read


@pytest.mark.parametrize(
    "content",
    [
        OBJECT,
        f"[\r\n{OBJECT.upper()}\r\n]".encode("utf-8-sig"),
        OBJECT.replace("8,", '"8",', 1).replace("16", "16.0"),
        CSV,
        CSV.encode("utf-16"),
        CSV.replace("first", "café").encode("cp1252"),
        "Layers, 2026\n\n" + CSV.upper().replace(",", ";").replace("\n", "\r\n;;;\r\n"),
        "sep=\t\n" + CSV.replace(",", "\t"),
        'Batch, In Channels, K, Size, Kernel Size, Stride, Pad, Notes,\n8.0, 16, 32, "[28, 30]", "3,5", 2 1, 1x2,hi,\n',
        "w,h,c,n,k,s,r,pad_w,pad_h,stride_w,stride_h\n30,28,16,8,32,5,3,2,1,1,2",
        f'{{"version": 1, "problems": [{OBJECT}]}}',
        f'{{"version": 1}}\n{OBJECT}',
        f'{OBJECT[:-1]}, "notes": "{LINE} -n 1"}}',
        CSV.replace("name", "notes").replace("first", f"{LINE} -n 1"),
        *(CSV.replace("28x30", "28\xd730").encode(code) for code in ("cp1252", "utf-16-le", "utf-16-be", "utf-32")),
        CSV.replace("first", "\u5c42").encode("gbk"),
        LINE,
        f"{LINE} -M 0 -~ 2 -& 3 -N 1 -J 1 --pad_val 0 --in_cast_type -1 -d x.bin -e w.bin",
        f"Command '{LINE.split()}' returned non-zero exit status 1.",
        str(LINE.split()).replace("'", '"').replace(" ", ""),
        f"{LINE}\nstats: name, n, c, ho, wo, x, y, k, flopCnt\nstats: fwd-conv3x5u2, 8, 16, 14, 30, 3, 5, 32, 1\n",
        f'{{"step": 1}}\nn, c, k, loss\n{LINE}\n',
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{LINE}",
        f"me@box:~$ MIOPEN_FIND_MODE=1 /opt/rocm/bin/{LINE} 2>&1 | tee log",
        f'PS> & "C:\\Program Files\\MIOpenDriver.exe" convfp16 {FLAGS}',
        f"'{LINE}' # the slow one",
        LINE.replace(" -k", " \\\r\n  -k").replace(" -u", " ^\n-u").replace(" -m", "\n   -m"),
        f"convfp16 -n 1 --in_d 9 --fil_d 5 {FLAGS.replace('-c ', '--in_channels=')} -V 0 -i 10 -S -1",
        LINE.replace("-p 1 -q 2", "-p 7 -z same").replace("-H 28", "-H 27") + " -H 28 -z default -p 1 -q 2",
    ],
)
def test_every_spelling_gives_the_same_problem(read, content):
    assert [entry.problem for entry in read(content).entries] == [WANTED]


def test_miopens_defaults_3d_flags_and_layouts(read):
    assert read("MIOpenDriver conv").entries[0].problem == rc.ConvProblem(100, 3, 32, (32, 32), (3, 3), dtype="fp32")
    line = "MIOpenDriver convbfp16 -_ 3 -! 9 -@ 2 -$ 1 -# 3 -^ 4 -l 2 -c 4 -g 2 -b 1 -I NDHWC -f NDHWC -O NDHWC"
    wanted = rc.ConvProblem(100, 4, 32, (9, 32, 32), (2, 3, 3), (3, 1, 1), (4, 2, 1), (1, 0, 0), groups=2, dtype="bf16")
    assert read(line).entries[0].problem == dataclasses.replace(wanted, layout="nhwc", bias=True)
    assert read("MIOpenDriver conv -y 5 -x 4 -z same").entries[0].problem.pad_right == (2, 1)


def test_a_log_merges_repeats_and_accounts_for_every_line(read):
    lines = ["starting", LINE, "MIOpenDriver bnorm -n 8", LINE + " -Z 1", "", LINE, LINE + " -n 4"]
    found = read("\n".join(lines))
    assert [(entry.problem.n, entry.count) for entry in found.entries] == [(8, 2), (4, 1)]
    assert "line 4: --tensor_vect 1 is not supported" in found.notes[0]
    assert "1 repeat(s) merged, 2 other line(s) skipped" in found.notes[1]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"{LINE} 10%|#   | 1/10", "expected a flag"),
        (f"{LINE[:35]}{LINE}", "another command starts"),
        ("we then ran MIOpenDriver conv on each layer", "expected a flag"),
        ("see MIOpenDriver conv", "has no flags"),
        (f"{LINE} -y 99", "the output is empty"),
        (LINE.replace("fp16", "fp8"), "not supported"),
    ],
)
def test_a_bad_line_is_named_and_does_not_end_the_log(read, line, reason):
    found = read(f"{LINE}\n{line}\n{LINE} -n 4\n")
    assert [entry.problem.n for entry in found.entries] == [8, 4]
    assert "line 2" in found.notes[0] and reason in found.notes[0]


@pytest.mark.parametrize(("prefix", "ending"), [("", ""), (LOGGED, ""), (LOGGED, "\n")])
def test_a_log_that_is_cut_anywhere_gives_no_other_problem(read, prefix, ending):
    line = prefix + LINE
    for length in range(len(line)):
        assert [entry.problem for entry in read(f"{line}\n{line[:length]}{ending}").entries] == [WANTED]
    assert "line 2: the command looks cut off" in read(f"{line}\n{line.partition('2 -y')[0]}{ending}").notes[0]


def test_a_log_that_is_wrapped_anywhere_gives_no_other_problem(read):
    line = f"{LOGGED}{LINE}"
    whole = 0
    for at in range(line.index(" -n"), len(line)):
        found = read(f"{line[:at]}\n{line[at:]}\nmake -j 8\n{line}\n")
        assert [entry.problem for entry in found.entries] == [WANTED]
        whole += not any("skipped " in note for note in found.notes)
    assert whole > 50
    assert read(f"MIOpenDriver convfp16 -k 3\n2 {FLAGS.replace('-k 32 ', '')}\n").entries[0].problem == WANTED


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{LOGGED}{LINE} -M 1\n{LOGGED}{LINE.replace('fp16', '')}", "cut off"),
        (f"{LINE}\n{LINE}\n{LINE.partition('2 -y')[0]}\n", "cut off"),
        (f"{LOGGED}{LINE}\n{LOGGED}{LINE}\n -k 64 -y 1 -x 1 -F 1 -t 1\n", "repeats flags"),
        (f"{LOGGED}MIOpenDriver CBAInfer -F 2 -n 1 -c 3 -H 8 -W 8 -m 1\n{LINE}\n", "normalisation"),
    ],
)
def test_a_damaged_line_is_named_and_not_run(read, text, words):
    found = read(text)
    assert [entry.problem for entry in found.entries] == [WANTED] and words in found.notes[0]


@pytest.mark.parametrize(
    "text",
    [f"     12 convfp16 {FLAGS}\n", f"${{DRIVER}} convfp16 {FLAGS}\n", f'{{"log": "{LOGGED}{LINE}\\n", "at": 1}}\n'],
)
def test_commands_as_tools_pass_them_on(read, text):
    assert [entry.problem for entry in read(text).entries] == [WANTED]


def test_commands_on_one_line_and_a_short_last_line_are_read(read):
    assert [entry.problem.n for entry in read(f"{LINE} && ./{LINE} -n 4").entries] == [8, 4]
    assert [entry.problem.n for entry in read("conv -n 2 -p 1\nconv -n 3").entries] == [2, 3]


def test_math_types_fusions_and_single_layouts(read):
    def problem(line):
        return read(line).entries[0].problem

    assert [problem(f"conv {FLAGS} -M {math}").precision for math in (0, 1, -1)] == ["tf32", None, None]
    for mode, epilogue in {
        4: {"bias": True, "activation": "relu"},
        5: {"activation": "relu"},
        6: {"bias": True},
    }.items():
        assert problem(f"MIOpenDriver CBAInferfp16 -F {mode} {FLAGS}") == dataclasses.replace(WANTED, **epilogue)
    found = read(f"{LINE} --out_layout NHWC")
    assert found.entries[0].problem.layout == "nhwc" and "all three take it" in found.notes[0]
    assert read(f"{LINE} -I NHWC -O NCHW", layout="nchw").entries[0].problem == WANTED


def test_a_spreadsheets_total_row_is_skipped_with_a_note(read):
    found = read(CSV + "Total,8,16,32,28x30,3x5,2x1,1x2\n")
    assert [entry.name for entry in found.entries] == ["first"]
    assert "line 3: 'Total' marks a summary" in found.notes[0]


def test_composable_kernels_two_forms():
    shape = "3 5 28 30 2 1 1 1 1 2 1 2"
    old, grouped, default = reading.read([f"0 1 7 2 8 32 16 {shape}", f"2 2 1 2 4 8 8 4 {shape}", "1 2 0"]).entries
    wanted = dataclasses.replace(WANTED, dtype="fp32", layout="nhwc")
    assert (old.problem, grouped.problem) == (wanted, dataclasses.replace(wanted, groups=4))
    assert old.settings == {"verify": False, "x": "integers", "w": "integers", "y": "integers", "repeats": 7}
    assert default.name == "n128_c192_k256_71x71_f3x3_s2_p1"


def test_flags_replace_fields(read):
    (entry,) = read(OBJECT[:-1] + ', "dtype": "int8", "out_dtype": "int32"}', dtype="bf16", padding=0).entries
    assert entry.problem == dataclasses.replace(WANTED, dtype="bf16", pad_left=0, pad_right=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"\n{LINE} -F 8", "line 2: --forw must be 0 to 7"),
        (f"{LINE} -m trans -Y 9", "line 1: output_padding"),
        (f"\n{LINE} --out_cast_type fp8", "line 2: --out_cast_type fp8 is not supported"),
        (f"{LINE} --shiny 1", "'--shiny' is not a known"),
        (f"MIOpenDriver CBAInfer -F 0 {FLAGS}", "CBAInfer -F 0 fuses a batch normalisation"),
        (f"MIOpenDriver CBAInfer -F 4 -m 2 {FLAGS}", "other than ReLU"),
        (f'{{"version": 2, "problems": [{OBJECT}]}}', "states version 2, and this release reads version 1"),
        (f"{LINE} -y 99", "line 1: the output is empty along H"),
        (f"{LINE} -n", "-n has no value"),
        (f"{LINE} -n 8k", "-n must be an integer"),
        (f"{LINE} -I NHWC -O NCHW", "layouts differ"),
        (f"{LINE} -L 4", "vector_length 4"),
        (LINE.replace("fp16", "fp8"), "'convfp8' is not supported"),
        (CSV + "second,8,16,32,28,30,3x5,2x1,1x2", "line 3: the row has 9 cells"),
        (CSV + "second,8,16,32,28x30,3x5", "line 3: the row has 6 cells"),
        (CSV.replace("stride", "strid"), "line 2: 'strid' is not a known field.*Did you mean stride"),
        (CSV.replace("stride", "s"), "line 1: column s could be"),
        (CSV.replace("28x30", '"1,920"'), "one number or two"),
        (CSV.replace(",16,", ",1.024,"), "c must be an integer"),
        (CSV.replace("name", "direction").replace("first", "trans"), "line 2: .*the directions are"),
        ("n,c,k\n1,2,3", "line 2: a conv problem needs size, filter"),
        ("n,c,k,size,filter\n", "holds no convolution"),
        (f'[{OBJECT},\n{OBJECT[:-1]}, "transposed": true}}]', "line 2: 'transposed' is not a known field"),
        (f'[{OBJECT},\n{OBJECT[:-1]}, "n": 2}}]', "'n' is given twice"),
        (f"[{OBJECT},\n{OBJECT[:20]}", "line 2: not valid JSON"),
        ("[" * 100_000, "not usable JSON"),
        ("1 2 0 2 8 32 16 3 3", "takes 19 arguments"),
        ("./example_convnd_bwd_data_xdl 1 2 0", "backward"),
        ("./example_convnd_fwd_xdl_fp64 1 2 0", "fp64"),
        (bytes(range(256)), "holds no problems"),
        ("", "holds no problems"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_refusals_name_the_cause_and_the_line(read, content, message):
    with pytest.raises(rc.ProblemError, match=message):
        read(content)
