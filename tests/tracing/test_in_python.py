"""`rc.trace` with our own launches, on any device, and the comparison of two runs."""

import json
import struct

import numpy as np
import pytest
from click.testing import CliRunner

import rawconv as rc
from rawconv.cli.main import main
from rawconv.runtime.launching import observers
from rawconv.tracing import trace_file
from tests.tracing.conftest import HERE

pytestmark = pytest.mark.filterwarnings("ignore:rc.trace. other libraries")


@pytest.fixture(scope="module")
def module(device):
    return device.load(rc.compile(HERE / "kernels.cu", target=device))


@pytest.fixture
def scale(module):
    return module.kernel("scale", "float a, float* x, int n")[1, 32]


def test_a_record(device, scale):
    x = device.array([1, 2], "float32")
    with rc.trace() as launches:
        scale(2.5, x, 2)
    scale(1, x, 2)
    (launch,) = launches
    assert (launch.kernel, launch.name, launch.grid, launch.block) == ("scale", scale.name, (1, 1, 1), (32, 1, 1))
    assert launch.arguments == {"a": 2.5, "x": x.address, "n": 2}
    assert launch.data == scale.kernel.pack(2.5, x, 2)
    assert f"(a=2.5, x=float32[2] at {x.address:#x}, n=2) at " in str(launch) and "test_in_python.py:" in launch.source
    assert x.numpy().tolist() == [2.5, 5] and not observers.active


def test_traces_nest_and_each_keeps_its_own_kernels(module, scale):
    with rc.trace() as outer:
        scale(1, None, 0)
        with rc.trace("samp") as inner:
            scale(1, None, 0)
            module.kernel("sample")[1, 1](0)
    assert [(launch.number, launch.kernel) for launch in inner] == [(1, "sample")]
    assert outer.summary().splitlines() == ["3 launches of 2 kernels", "  2  scale", "  1  sample", *outer.notes]


def test_a_graph_is_listed_each_time_that_it_runs(device, scale):
    stream, x = device.stream(), device.array([1], "float32")
    with rc.trace() as launches:
        with stream.capture() as graph:
            scale.on(stream)(2, x, 1)
        graph.launch(), graph.launch()
    assert [(launch.kernel, launch.graph) for launch in launches] == [("scale", 1)] * 2


def test_a_convolution_is_checked_captured_and_replayed(device, tmp_path):
    rng = np.random.default_rng(0)
    x, w = (device.array(rng.integers(-3, 4, shape), "float16") for shape in ((1, 8, 6, 6), (8, 8, 3, 3)))
    with rc.trace(check=True, capture=tmp_path) as launches:
        rc.conv(x, w)
    assert launches and not launches.problems and not launches.warnings
    for launch in launches:
        assert rc.replay(launch.capture, device).comparisons


def test_a_fault_on_the_cpu_device_is_a_problem(tmp_path):
    scale = rc.Device("cpu").load(rc.compile(HERE / "kernels.cu", target="cpu")).kernel("scale")[1, 32]
    with rc.trace(check=True, capture=tmp_path) as launches, pytest.raises(rc.KernelError):
        scale(1, None, 1)
    assert "#1 scale: it failed" in launches.problems[0] and launches[0].capture in launches.problems[0]


@pytest.mark.parametrize("options", [{"kernel": 3}, {"capture": __file__}, {"header": "none.h"}, {"capture_limit": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(rc.ArgumentError), rc.trace(**options):
        pass


@pytest.fixture
def compared(device, module, scale, tmp_path):
    """Each run gets arrays of its own. It gives the exit status and the words."""

    def compare(old, new, *options):
        kept = []
        for name, run in (("old", old), ("new", new)):
            kept.append(device.zeros(32))
            with rc.trace() as launches:
                run(kept[-1])
            (tmp_path / name).write_bytes(b"".join(trace_file.line("launch", each.to_json()) for each in launches))
        result = CliRunner().invoke(main, ["diff", str(tmp_path / "old"), str(tmp_path / "new"), *options])
        return result.exit_code, result.output

    return compare


def test_runs_agree_addresses_aside(compared, module, scale):
    def run(x):
        scale(2, x, 3)
        module.kernel("gather")[1, 1](np.array([0, x.address, x.address], "u8").tobytes())

    assert compared(run, run) == (0, "The runs agree in all 2 launches, addresses aside.\n")


def test_where_runs_part(compared, scale):
    def once(x):
        scale(2, x, 3)

    status, text = compared(lambda x: (once(x), once(x)), lambda x: (once(x), scale(2, None, 0)))
    assert status == 1 and "part after 1 launch." in text and "argument n: 3 became 0" in text and "argument x" in text
    status, text = compared(once, lambda x: None, "--json")
    assert (status, json.loads(text)["differences"]) == (1, ["the new run has no more launches"])
    assert "block: [32, 1, 1] became [8, 1, 1]" in compared(once, lambda x: scale.kernel[1, 8](2, x, 3))[1]


def test_bytes_that_may_be_padding_are_a_note(compared, module):
    gather = module.kernel("gather")[1, 1]
    status, text = compared(lambda x: gather(bytes(24)), lambda x: gather(b"\0\0\0\0\7\x7f".ljust(24, b"\0")))
    assert (
        status == 0
        and "note: in 1 case the bytes of a struct" in text
        and "(byte 0): 0x0 became 0x7f0700000000" in text
    )


def test_a_number_in_a_struct_of_unknown_fields_parts_the_runs(compared, module):
    gather = module.kernel("gather")[1, 1]
    status, text = compared(*(lambda x, a=a: gather(struct.pack("if16x", 0, a)) for a in (2, 3.5)))
    assert status == 1 and "argument #1 (byte 0): the float 2.0 became the float 3.5" in text


def test_a_stored_trace_is_read_however_it_was_saved(tmp_path):
    stored = HERE.parent / "fixtures/formats/trace-v1.jsonl"
    text, path = stored.read_text(), tmp_path / "run.jsonl"
    for data in (text.replace("\n", "\r\n").encode("utf-16"), f'{text}\n{{"version": 1, "ev'.encode("utf-8-sig")):
        path.write_bytes(data)
        assert CliRunner().invoke(main, ["diff", str(stored), str(path)]).exit_code == 0
    for content, words in ((text.replace('"version": 1', '"version": 2'), "trace format 2"), (text + "x\n", "line 2")):
        path.write_text(content)
        result = CliRunner().invoke(main, ["diff", str(stored), str(path)])
        assert result.exit_code == 2 and words in result.output
