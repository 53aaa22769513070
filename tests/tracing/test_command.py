"""`rawconv trace` on programs that know nothing of rawconv, over the stand-in for libcuda and CUPTI."""

import json
import re
import signal
import sys
import venv

import pytest

from rawconv.tracing.settings import Settings
from tests.tracing.conftest import HERE

ADDRESS = "0x[0-9a-f]{12}"
SCALE = "x = array('2f', 1, 2)\nscale_by(2.5, x, 2)\n"


def launches(done):
    return re.findall(r"(?m)^rawconv\S*: #\d+ (.*)", done.stderr)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_listing_leaves_output_and_status_alone(rig, tmp_path):
    code = f"""{SCALE}launch(gather, table(iQQ=[0, x, 0]), stream=0x70000)
packed, size = ctypes.create_string_buffer(struct.pack("fQi", -1, x, 1)), c_size_t(20)
extra = (c_void_p * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size), 0)
cuda.cuLaunchKernel(scale, 1, 2, 3, 4, 5, 6, 7, None, None, extra)
import sys; print(values(x, "2f"), "numpy" in sys.modules); sys.exit(5)"""
    done = rig.python(tmp_path, code, "--")
    assert (done.returncode, done.stdout) == (5, "(-2.5, 5.0) False\n"), done.stderr
    assert [re.sub(ADDRESS, "X", line).partition(" at ")[0] for line in launches(done)] == [
        "cuda:0 scale[grid=(1, 1, 1), block=(32, 1, 1)](2.5, X, 2)",
        "cuda:0 gather[grid=(1, 1, 1), block=(32, 1, 1), stream=0x70000](<24 bytes 0x0 X 0x0>)",
        "cuda:0 scale[grid=(1, 2, 3), block=(4, 5, 6), shared=7](-1.0, X, 1)",
    ]
    assert launches(done)[2].endswith(" at program.py:7")
    assert done.stderr.endswith("rawconv: 3 launches of 2 kernels\nrawconv:   2  scale\nrawconv:   1  gather\n")


def test_a_native_program_is_traced(rig, tmp_path):
    program = rig.compile(HERE / "native.c", tmp_path / "native", rig.library)
    done = rig.run(sys.executable, "-m", "rawconv", "trace", "--check", program, LANG="C.UTF-8")
    assert (done.returncode, done.stdout) == (7, "9 18 in the locale C\n"), done.stderr
    assert [re.sub(ADDRESS, "X", line) for line in launches(done)] == [
        "cuda:0 scale[grid=(2, 3, 4), block=(5, 6, 7), shared=8, stream=0x90000, cluster=(2, 1, 1)](3.0, X, 2)",
        "cuda:0 scale[grid=(1, 1, 1), block=(32, 1, 1), cooperative=True](3.0, X, 2)",
    ]


@pytest.mark.parametrize("options", [("--",), ("--check", "--capture", "cases")])
def test_a_graphs_kernels_are_listed_when_it_runs(rig, tmp_path, options):
    code = """x, stream, graph = array("2f", 1, 2), c_void_p(0x70000), c_void_p()
cuda.cuStreamBeginCapture_v2(stream, 0)
scale_by(2, x, 2, stream=stream.value), scale_by(1, x, 0, stream=stream.value)
cuda.cuStreamEndCapture(stream, byref(graph))
executable = made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
cuda.cuGraphLaunch(executable, None)
arguments = table(f=[5], Q=[x], i=[1])
cuda.cuGraphGetNodes(graph, nodes := (c_void_p * 2)(), byref(c_size_t()))
params = struct.pack("Q7I4Q", scale.value, 1, 1, 1, 8, 1, 1, 0, ctypes.addressof(arguments), 0, 0, 0)
cuda.cuGraphExecKernelNodeSetParams_v2(executable, c_void_p(nodes[0]), params)
cuda.cuGraphLaunch(executable, None)
print(values(x, "2f"))"""
    done = rig.python(tmp_path, code, *options)
    assert (done.returncode, done.stdout) == (0, "(10.0, 4.0)\n"), done.stderr
    assert [re.sub(ADDRESS, "X", line) for line in launches(done)[::2]] == [
        "cuda:0 scale[grid=(1, 1, 1), block=(32, 1, 1), graph=1](2.0, X, 2) at program.py:7",
        "cuda:0 scale[grid=(1, 1, 1), block=(8, 1, 1), graph=1](5.0, X, 1) at program.py:12",
    ]
    assert len(launches(done)) == 4
    assert ("not captured: #1 scale: it ran in a graph" in done.stderr) == ("--capture" in options)


def test_records_and_the_summary_survive_a_crash(rig, tmp_path):
    done = rig.python(tmp_path, f"{SCALE}os.kill(os.getpid(), 9)", "--json", "run.jsonl", "--quiet")
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, "rawconv: 1 launch of 1 kernel\nrawconv:   1  scale\n")
    (record,) = records(tmp_path / "run.jsonl")
    assert (record["version"], record["kernel"], record["block"]) == (1, "scale", [32, 1, 1])
    assert record["arguments"][0] == {"name": "#1", "type": "float", "value": 2.5}


def test_threads_forks_and_children(rig, tmp_path):
    code = f"""import subprocess, sys, threading
{SCALE}threads = [threading.Thread(target=lambda: [scale_by(1, x, 0) for _ in range(200)]) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
if not os.fork():
    launch(sample, table(Q=[0])), os._exit(0)
os.wait()
child = "from driver import *; launch(gather, table(iQQ=[0, 0, 0]))"
print(subprocess.run([sys.executable, "-c", child], capture_output=True).stderr)"""
    done = rig.python(tmp_path, code, "--")
    assert (done.returncode, done.stdout) == (0, "b''\n"), done.stderr
    assert len(launches(done)) == 803
    assert "803 launches of 3 kernels\nrawconv:   801  scale\n" in done.stderr


def test_kernels_can_be_left_out(rig, tmp_path):
    done = rig.python(tmp_path, f"{SCALE}launch(sample, table(Q=[0]))", "--kernel", "s?mp*")
    assert [line.split("[")[0] for line in launches(done)] == ["cuda:0 sample"]


def test_a_pasted_name_is_a_pattern():
    name = "gather<std::array<char*, 3>, int [4]>"
    assert Settings(kernels=("char*, 3>, int [4]",)).wants(name) and not Settings(kernels=("int [5]",)).wants(name)


def test_a_python_without_rawconv_is_traced_and_sees_none_of_its_packages(rig, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    code = f"from driver import *\n{SCALE}import importlib.util\nprint(importlib.util.find_spec('pytest'))"
    script = f"import sys; sys.path.insert(0, {str(HERE)!r}); exec({code!r})"
    program = ("env", "-u", "PYTHONPATH", tmp_path / "bare/bin/python", "-c", script)
    done = rig.run(sys.executable, "-m", "rawconv", "trace", "--capture", tmp_path, *program)
    assert done.stdout == "None\n" and "1 capture saved" in done.stderr, done.stderr


def test_a_python_that_cannot_be_traced_is_named_in_the_summary(rig, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.version_info = (3, 10, 0)")
    (tmp_path / "program.py").write_text(f"from driver import *\n{SCALE}")
    program = ("sh", "-c", f'PYTHONPATH="$PYTHONPATH:{tmp_path}" "$0" program.py', sys.executable)
    done = rig.run(sys.executable, "-m", "rawconv", "trace", "--check", *program, cwd=tmp_path)
    assert done.stderr.splitlines()[:2] == [
        "rawconv: 0 launches of 0 kernels",
        f"rawconv: note: {sys.executable} was not traced: rawconv needs Python 3.11 or later",
    ]


def test_an_error_of_ours_is_reported_and_the_program_goes_on(rig, tmp_path):
    code = f"from rawconv.tracing import callers\ncallers._shown = None\n{SCALE}print(values(x, '2f'))"
    done = rig.python(tmp_path, code, "--")
    assert (done.returncode, done.stdout) == (0, "(2.5, 5.0)\n")
    assert "an error in rawconv left a call untraced" in done.stderr and "TypeError" in done.stderr


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 3), ("SIGTERM", 4)])
def test_a_signal_inside_a_callback_still_reaches_the_program(rig, tmp_path, name, status):
    code = f"""import signal, sys, time
from rawconv.tracing.program import child
child.source_line = lambda frame: signal.raise_signal(signal.{name})
signal.signal(signal.SIGINT, signal.default_int_handler), signal.signal(signal.SIGTERM, lambda *_: sys.exit(4))
try:
    scale_by(1, 0, 0)
    [time.sleep(0.01) for _ in range(1000)]
except KeyboardInterrupt:
    sys.exit(3)"""
    assert rig.python(tmp_path, code, "--").returncode == status


@pytest.mark.parametrize(
    ("variables", "words"),
    [({"STAND_IN_PROFILER": "1"}, "a profiler holds CUPTI"), ({"RAWCONV_CUPTI_LIBRARY": "/none"}, "no CUPTI for CUDA")],
)
def test_without_cupti_it_says_why(rig, tmp_path, variables, words):
    done = rig.python(tmp_path, SCALE, "--", **variables)
    assert done.returncode == 0 and words in done.stderr.partition("0 launches")[2]


def test_memory_stays_flat(rig, tmp_path):
    code = """import gc, sys
def blocks(count):
    for n in range(count):
        scale_by(n, n << 8, 0, block=n % 1000, stream=n << 16)
    gc.collect()
    return sys.getallocatedblocks()
print(-blocks(3000) + blocks(12000))"""
    assert int(rig.python(tmp_path, code, "--").stdout) < 500


def test_signs_are_warnings(rig, tmp_path):
    code = """x = array("32f", *[1] * 32)
launch(scale, table(f=[1], Q=[x], f_=[30]))
launch(scale, table(d=[2.5], Q=[x], i=[1]))
scale_by(1, ctypes.addressof(ctypes.create_string_buffer(8)), 0)"""
    done = rig.python(tmp_path, code, "--check")
    assert done.returncode == 0, done.stderr
    assert "warning: #1 scale: argument #3 is 1106247680, which has the bits of the float 30.0" in done.stderr
    assert re.search("warning: #2 scale: argument 1 takes 4 bytes .* the double 2.5", done.stderr)
    assert re.search("warning: #3 scale: argument 2 is .* the host's memory", done.stderr)


def test_a_header_names_a_structs_fields_and_has_them_judged(rig, tmp_path):
    code = "launch(gather, table(iQQ=[0, 0x1234, 0]))"
    assert (
        "not judged: the bytes of unknown type in the arguments of 1 kernel"
        in rig.python(tmp_path, code, "--check").stderr
    )
    done = rig.python(tmp_path, code, "--check", "--header", HERE / "kernels.cu")
    assert "(job={n=0, rows=0x1234, sums=null})" in done.stderr and "not judged" not in done.stderr
    assert "warning: #1 gather: argument job.rows is 0x1234, which is in no allocation" in done.stderr


def test_a_broken_specialisation_of_tritons_is_a_problem(rig, tmp_path):
    entry = ".visible .entry add(.param .u64 .ptr .global .align 1 add_param_0, .param .u32 add_param_1)"
    ptx = f".version 8.4\n.target sm_80\n.address_size 64\n{entry}\n.reqntid 32\n{{ ret; }}\n"
    ttir = "tt.func public @add(%x: !tt.ptr<f32> {tt.divisibility = 16 : i32}, %n: i32 {tt.divisibility = 16 : i32}) {"
    folder = tmp_path / "cache" / "KEY"
    folder.mkdir(parents=True)
    (folder / "add.ptx").write_text(ptx), (folder / "add.ttir").write_text(ttir)
    code = f"""add = made("cuModuleGetFunction", made("cuModuleLoadDataEx", {ptx.encode()}, 0, None, None), b"add")
launch(add, table(Q=[array("32x")], i=[32])), launch(add, table(Q=[array("32x")], i=[33]))"""
    done = rig.python(tmp_path, code, "--check", TRITON_CACHE_DIR=str(folder.parent))
    assert done.returncode == 1 and "1 problem, 0 warnings" in done.stderr, done.stderr
    assert "#2 add: argument n is 33, expected a multiple of 16" in done.stderr


def test_pointers_to_nothing_are_problems(rig, tmp_path):
    code = f"""{SCALE}cuda.cuMemFree_v2(c_uint64(x))
for _ in range(3):
    scale_by(1, x + 4, 0), scale_by(1, 0x123400, 0)
scale_by(1, 0, 0, block=2000)
launch(gather, table(iQQ=[0, x, 0]))"""
    done = rig.python(tmp_path, code, "--check")
    summary = done.stderr.partition("launches of")[2]
    assert done.returncode == 1 and "3 problems" in summary, done.stderr
    assert re.search(f"#2 scale: argument 2 is {ADDRESS}, in memory that was freed after launch #1", summary)
    assert "#3 scale: argument 2 is 0x123400, which is in no allocation" in summary
    assert re.search("warning: #9 gather: argument 1 .byte 8. is .* freed after launch #1", done.stderr)
    assert "#8 scale: it failed: refused" in summary


def test_the_launch_that_faults_is_named_and_saved(rig, tmp_path):
    code = f"{SCALE}scale_by(1, 0, 1)\nprint(scale_by(1, x, 1))"
    done = rig.python(tmp_path, code, "--check", "--capture", "cases")
    assert (done.returncode, done.stdout) == (1, "700\n")
    assert "problem: #2 scale: it faulted: an illegal access" in done.stderr and "1 problem," in done.stderr
    (path,) = (tmp_path / "cases").glob("*-0002-scale.rcap")
    replayed = rig.run(sys.executable, "-m", "rawconv", "replay", path, "--device", "cpu")
    assert replayed.returncode == 3 and "null" in replayed.stderr


def test_a_kernel_that_waits_for_a_later_one_is_not_waited_for(rig, tmp_path):
    code = "from rawconv.tracing import tracer\ntracer.PATIENCE = 0.1\n" + "scale_by(1, 0, 0, stream=0x70000)\n" * 2
    done = rig.python(tmp_path, code, "--check", STAND_IN_SPINS="1")
    assert done.returncode == 0 and len(launches(done)) == 2 and "still busy after 0.1 s" in done.stderr


def test_trace_in_python_sees_everyones_launches_once(rig, tmp_path):
    code = """import rawconv as rc
with rc.trace() as launches:
    scale_by(2, 0, 0)
    rc.Device("cuda").load(PTX).kernel("scale", "float a, float* x, int n")[1, 1](3, None, 0)
scale_by(4, 0, 0)
print([launch.arguments for launch in launches], cuda.cuptiSubscribe(None, None, None))"""
    done = rig.python(tmp_path, code)
    assert done.stdout == "[{'#1': 2.0, '#2': 0, '#3': 0}, {'a': 3.0, 'x': 0, 'n': 0}] 0\n", done.stderr


@pytest.mark.parametrize("profiler", ["0", "1"])
def test_our_own_graphs_are_listed_once_whoever_holds_cupti(rig, tmp_path, profiler):
    code = """import rawconv as rc
device = rc.Device("cuda")
stream, scale = device.stream(), device.load(PTX).kernel("scale", "float a, float* x, int n")[1, 1]
with rc.trace() as launches:
    with stream.capture() as graph:
        scale.on(stream)(3, None, 0)
    graph.launch(), graph.launch()
print([(launch.kernel, launch.graph) for launch in launches])"""
    done = rig.python(tmp_path, code, STAND_IN_PROFILER=profiler)
    assert done.stdout == "[('scale', 1), ('scale', 1)]\n", done.stderr
    assert ("a profiler holds CUPTI" in done.stderr) == (profiler == "1")
