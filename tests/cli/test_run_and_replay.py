import json
import shlex
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

from rawconv.cli.main import main
from rawconv.verify import shell_values
from tests.verify import kernels
from tests.verify.kernels import integers

SAXPY = f"run k.ptx saxpy -g 3 -b 128 -p '{kernels.SAXPY}'"


@pytest.fixture
def rawconv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.ptx").write_bytes(kernels.code().images[0].data)
    np.save("x.npy", integers())
    np.save("want.npy", 1 - 2.5 * integers())
    return lambda line: CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def test_run_compares_saves_and_times(rawconv):
    done = rawconv(f"{SAXPY} -2.5 x.npy ones:300 n=300 --expect y=want.npy --save 2=y.npy --flop 600 --json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["passed"], report["comparisons"]["y"]["total"]) == (0, True, 300)
    assert report["timing"]["tflops"] > 0
    assert np.array_equal(np.load("y.npy"), np.load("want.npy"))


def test_a_wrong_result_exits_1_with_a_picture_and_no_timing(rawconv, tmp_path):
    done = rawconv(f"{SAXPY} -2.5 x.npy zeros:f32:300 300 --expect y=want.npy --picture e.png --time")
    assert done.exit_code == 1
    assert "constant offset of -1" in done.stdout
    assert "median" not in done.stdout
    assert (tmp_path / "e.png").exists()


def test_run_is_guarded_without_a_prototype(rawconv):
    copy = "run k.ptx copy -g 3 -b 128 random:f32:300 out:f32:300"
    assert rawconv(f"{copy} 300 1 1").exit_code == 0
    assert "unwritten: argument 2" in rawconv(f"{copy} 299 1 1").stdout
    assert "overrun: argument 2" in rawconv(f"{copy} i32:301 1 1").stdout


@pytest.mark.parametrize(("y", "exit_code"), [("zeros:299", 1), ("null", 3)])
def test_a_launch_that_goes_wrong_is_captured_too(rawconv, y, exit_code):
    assert rawconv(f"{SAXPY} 1 x.npy {y} 300 --isolate --capture bad.rcap").exit_code == exit_code
    assert rawconv("replay bad.rcap --isolate").exit_code == exit_code


def test_source_and_struct_fields(rawconv, tmp_path):
    source = """struct P { short2 pair; int* out; }; __global__ void k(P p) { *p.out = p.pair.x * p.pair.y; }"""
    (tmp_path / "k.cu").write_text(source)
    done = rawconv(
        "run k.cu k -g 1 -b 1 -p 'struct P { short2 pair; int* out; }; P p' p.pair=6,-7 p.out=out:1 --save p.out=o.npy"
    )
    assert done.exit_code == 0
    assert np.load("o.npy").tolist() == [-42]


def test_bf16_survives_npy_files(rawconv):
    values = integers(8).astype(ml_dtypes.bfloat16)
    shell_values.save("b.npy", values)
    line = "run k.ptx copy_bytes -g 1 -b 16 b.npy:bf16 out:bf16:8 16 --expect 1=b.npy --save 1=c.npy"
    assert rawconv(line).exit_code == 0
    assert np.array_equal(shell_values.load("c.npy:bfloat16"), values)


def test_run_captures_and_replay_compares_a_new_build(rawconv, tmp_path):
    assert rawconv(f"{SAXPY} -2.5 x.npy ones:300 300 --capture c.rcap").exit_code == 0
    assert rawconv("replay c.rcap --save y=y.npy").exit_code == 0
    assert np.array_equal(np.load("y.npy"), np.load("want.npy"))
    (tmp_path / "new.ptx").write_bytes(kernels.code(mistake=1).images[0].data)
    done = rawconv("replay c.rcap --module new.ptx --json")
    assert (done.exit_code, json.loads(done.stdout)["comparisons"]["y"]["worst"][0]["index"]) == (1, [7])
    assert rawconv("replay c.rcap --module new.ptx --atol 1").exit_code == 0


def test_a_fault_exits_3(rawconv):
    done = rawconv(f"{SAXPY} 1 null zeros:300 300 --isolate")
    assert (done.exit_code, done.stdout) == (3, "")
    assert "saxpy" in done.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{SAXPY} 1 missing.npy zeros:300 300", "cannot read missing.npy"),
        (f"{SAXPY} 1 objects.npy zeros:300 300", "not a .npy file of numbers"),
        (f"{SAXPY} 1 x.npy:f16 zeros:300 300", "elements of 4 bytes"),
        (f"{SAXPY} 1 x.npy zeros:f64:300 300", "expected float32"),
        (f"{SAXPY} 1 x.npy zeros:f32 300", "needs a type and a shape"),
        (f"{SAXPY} 1 x.npy zeros:nope:3 300", "not a NumPy"),
        (f"{SAXPY} 1 x.npy zeros:300 i8:300", "does not fit int8"),
        (f"{SAXPY} 1 x.npy zeros:300 i32:1.5", "does not fit int32"),
        (f"{SAXPY} f16:1e9 x.npy zeros:300 300", "does not fit float16"),
        (f"{SAXPY} 1 x.npy zeros:300 --expct=y=x.npy", "--expect"),
        (f"{SAXPY} 1 x.npy zeros:300 nope", "cannot make an argument of 'nope'"),
        (f"{SAXPY} 1 x.npy zeros:300 300 --rtol 1e-3", "no expected result"),
        (f"{SAXPY} 1 x.npy zeros:300", "saxpy"),
        (f"{SAXPY} a=1 x.npy", "follows an argument"),
        (f"{SAXPY} a=1 a=2", "given twice"),
        (f"{SAXPY} 1 x.npy zeros:300 300 --expect z=x.npy", "no buffer 'z'"),
        (f"{SAXPY} 1 x.npy zeros:300 300 --save z=z.npy", "no result 'z'"),
        ("run k.ptx saxpy -g four", "expected X"),
        ("replay x.npy", "not a capture"),
    ],
)
def test_bad_input_exits_2_with_its_cause(rawconv, line, words):
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    done = rawconv(line)
    assert done.exit_code == 2
    assert words in done.stderr


@pytest.mark.parametrize(("memory", "kind", "exit_code"), [("tile", "shared-race", 3), ("y", "global-race", 1)])
def test_a_race_in_shared_memory_exits_as_a_fault(rawconv, memory, kind, exit_code):
    body = f"__shared__ int tile[64]; int i = threadIdx.x; {memory}[i] = i; y[64 + i] = {memory}[63 - i];"
    Path("racy.cu").write_text(f'extern "C" __global__ void racy(int* y) {{ {body} }}')
    done = rawconv("run racy.cu racy zeros:int32:128 -g 1 -b 64 --device cpu --json")
    assert done.exit_code == exit_code and kind in [each["kind"] for each in json.loads(done.stdout)["findings"]]
