import runpy
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import rawconv as rc
from rawconv.cli.main import main
from tests.objects import building, signatures

STRUCT_SOURCE = """
struct Span { const float* data; short shape[2]; };
extern "C" __global__ void total(Span span, float scale, float* out) { *out = scale * span.data[span.shape[1]]; }"""
STRUCT_PROTOTYPE = "struct Span { const float* data; short shape[2]; }; Span span, float scale, float* out"
HOSTILE = r'"k*/\n#error in\\\"\"\"\e[2J{0}??/\u202e"'


def emit(folder, data, language, *options):
    (folder / "object").write_bytes(data)
    result = CliRunner().invoke(main, ["inspect", str(folder / "object"), "--emit", language, *options])
    assert result.exit_code == 0, result.output
    return result.stdout


def hostile_hsaco():
    names = ["class", "self", "linux", "INT32_MAX", "x", "x", '"1 + 1"', HOSTILE, "uint8_t", "lambda", "_pad0"]
    arguments = [
        f".name: {name}, .offset: {8 * n + 8}, .size: 4, .value_kind: by_value" for n, name in enumerate(names)
    ]
    return building.handwritten_hsaco(HOSTILE, arguments, 96)


def output_of_c(folder, header, body, language="c"):
    (folder / "args.h").write_text(header)
    (folder / "main.c").write_text(f'#include "args.h"\n#include <stdio.h>\nint main(void) {{ {body} return 0; }}\n')
    standard = ["-x", "c", "-std=gnu11"] if language == "c" else ["-x", "c++", "-std=c++11"]
    command = [building.tool("gcc"), *standard, "-Wall", "-Wextra", "-Wtrigraphs", "-pedantic", "-Werror", "main.c"]
    compiled = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    return subprocess.run([folder / "a.out"], capture_output=True, check=True).stdout


def test_a_c_caller_packs_the_exact_bytes(tmp_path):
    header = emit(tmp_path, building.cubin(STRUCT_SOURCE), "c", "--prototype", STRUCT_PROTOTYPE)
    body = """static total_args args; args.span.data = (float*)16; args.span.shape[1] = -2; args.scale = 1.5f;
              args.out = (float*)32; fwrite(&args, 1, TOTAL_ARGS_SIZE, stdout);"""
    assert output_of_c(tmp_path, header, body) == struct.pack("<Q2h4xf4xQ", 16, 0, -2, 1.5, 32)


@pytest.mark.parametrize("language", ["c", "c++"])
def test_headers_of_generated_signatures_hold_their_own_assertions(tmp_path, language):
    data = building.cubin(signatures.source(signatures.generate(12, seed=2)), "sm_90a", options=("-O0",))
    header = emit(tmp_path, data, "c")
    kernels = rc.read(data).images[0].kernels.values()
    assert header.count("RAWCONV_ASSERT(offsetof") == sum(len(kernel.params) for kernel in kernels)
    body = "".join(f'printf("%d ", {kernel.short_name.upper()}_ARGS_SIZE);' for kernel in kernels)
    assert output_of_c(tmp_path, header, body, language).split() == [b"%d" % kernel.size for kernel in kernels]


def test_each_target_dependent_layout_gets_its_own_struct_and_none_is_guessed(tmp_path):
    source = 'struct alignas(64) Map { char b[128]; }; extern "C" __global__ void k(int*, Map) {}'
    header = emit(tmp_path, building.fatbin(source), "c")
    body = 'printf("%d %d", K_SM_80_ARGS_SIZE, K_SM_90A_ARGS_SIZE);'
    assert output_of_c(tmp_path, header, body) == b"160 176"
    (tmp_path / "k.ptx").write_bytes(building.ptx(source))
    result = CliRunner().invoke(main, ["inspect", str(tmp_path / "k.ptx"), "--emit", "c"])
    assert (result.exit_code, result.stdout) == (2, "")
    assert "depends on the target" in result.stderr


def test_hostile_names_stay_text(tmp_path):
    (name,) = rc.read(hostile_hsaco()).images[0].kernels
    assert "\x1b" in name
    header = emit(tmp_path, hostile_hsaco(), "c")
    macro = next(word for word in header.split() if word.endswith("_SYMBOL"))
    for language in ("c", "c++"):
        assert output_of_c(tmp_path, header, f"fputs({macro}, stdout);", language) == name.encode()

    module = emit(tmp_path, hostile_hsaco(), "python")
    assert (module + header).isascii()
    assert "\x1b" not in module + header
    (tmp_path / "hostile.py").write_text(module)
    (kernel_class,) = (value for value in runpy.run_path(tmp_path / "hostile.py").values() if hasattr(value, "pack"))
    assert name in kernel_class.__init__.__code__.co_consts


def test_the_python_module_launches_and_notices_another_build(device, tmp_path):
    if device.info.kind == "hip":
        pytest.skip("the kernel is PTX")
    (tmp_path / "kernels.py").write_text(emit(tmp_path, building.ptx(), "python"))
    fill = runpy.run_path(tmp_path / "kernels.py")["DemoFillDouble4"]
    out = device.zeros(5, "float64")
    fill(device.load(building.ptx()))[1, 1](out, 2, arg3=0.5)
    np.testing.assert_array_equal(out.numpy(), [0, 0, 0, 0, 2.5])
    with pytest.raises(rc.LoadError, match="generate its launcher again"):
        fill(device.load(building.ptx_text(f"{building.FILL}(.param .u32 n)")))


def test_mypy_checks_calls_against_the_python_module(tmp_path):
    pytest.importorskip("mypy")
    module = emit(tmp_path, building.ptx(STRUCT_SOURCE), "python", "--prototype", STRUCT_PROTOTYPE)
    calls = [
        'total[1, 32]({"data": x, "shape": [1, 2]}, 2.0, out=x)',
        'total.launcher((1, 2), 32)({"data": None, "shape": (1, 2)}, np.float32(2), rc.ptr(x))',
        'total[1, 32]({"data": x, "shape": [1, 2]}, x, x)  # wrong',
        'total[1, 32]({"data": x, "shape": [1, 2]}, 2.0, 4096)  # wrong',
        'total[1, 32]({"data": x, "shape": [1, 2]}, 2.0, np.zeros(3))  # wrong',
        'total[1, 32]({"data": x, "shape": [1.5, 2]}, 2.0, x)  # wrong',
        'total[1, 32]({"data": x}, 2.0, x)  # wrong',
        'total.pack({"data": x, "shape": [1, 2]}, 2.0)  # wrong',
    ]
    lines = ["import numpy as np, rawconv as rc, kernels", "def use(total: kernels.Total, x: rc.DeviceArray) -> None:"]
    lines += [f"    {call}" for call in calls]
    (tmp_path / "kernels.py").write_text(module)
    (tmp_path / "caller.py").write_text("\n".join(lines) + "\n")
    # Only the packages that the two files name are read, which keeps this quick.
    skipped = "torch.*,cupy.*,jax.*,rich.*,ml_dtypes.*,cuda.*,matplotlib.*,rawconv.ops.*,rawconv.cpu.*,rawconv.verify.*"
    settings = f"[mypy]\nmypy_path = {Path(rc.__file__).parents[1]}\n[mypy-{skipped}]\nfollow_imports = skip\n"
    (tmp_path / "mypy.ini").write_text(settings)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "caller.py", "kernels.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    flagged = {line.partition(": error")[0] for line in report.splitlines() if ": error" in line}
    assert flagged == {f"caller.py:{n}" for n, line in enumerate(lines, 1) if line.endswith("wrong")}, report
