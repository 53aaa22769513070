"""The mistakes that the CPU device reports, and what it says of each."""

import re
import signal
from pathlib import Path

import numpy as np
import pytest

import rawconv as rc

SOURCE = Path(__file__).parent / "faulty.cu"
COPY = "const float* from, float* to, long long read_shift, long long write_shift"


@pytest.fixture(scope="module")
def code():
    return rc.compile(SOURCE, target="sm_80", options=["-lineinfo"])


@pytest.fixture(scope="module")
def module(cpu, code):
    return cpu.load(code)


def source_line(comment):
    number = next(number for number, line in enumerate(SOURCE.read_text().splitlines(), 1) if f"// {comment}" in line)
    return f"faulty.cu:{number})"


def failure(launch, *arguments):
    with pytest.raises(rc.KernelError) as caught:
        launch(*arguments)
    return str(caught.value)


def test_an_overrun_names_the_line_block_thread_and_argument(cpu, code, module):
    message = failure(module.kernel("shifted_copy", COPY)[4, 32], cpu.zeros(128, "f"), cpu.zeros(128, "f"), 3, 0)
    assert "shifted_copy: out-of-bounds read of 4 bytes" in message
    assert "0 bytes past the end of the 512-byte buffer of argument 1 (from)" in message
    assert "in block (3, 0, 0), thread (29, 0, 0)" in message
    assert source_line("the read") in message
    line = int(re.search(r"PTX line (\d+)", message)[1])
    assert "ld.global" in code.images[0].data.decode().splitlines()[line - 1]


@pytest.mark.parametrize(
    ("shift", "where"),
    [
        (-2, "8 bytes before the 128-byte buffer of argument 2 (to)"),
        (5000, "19872 bytes past the end"),
        (2**45, "no device"),
    ],
)
def test_a_stray_write_changes_nothing(cpu, module, shift, where):
    to = cpu.zeros(32, "f")
    message = failure(module.kernel("shifted_copy", COPY)[1, 32], cpu.array(np.ones(32, "f")), to, 0, shift)
    assert "out-of-bounds write" in message
    assert where in message
    assert not to.numpy().any()


def test_the_block_is_counted_across_batches(cpu, module):
    x = cpu.zeros(300 * 256 - 1, "f")
    assert "block (299, 0, 0), thread (255, 0, 0)" in failure(module.kernel("shifted_copy", COPY)[300, 256], x, x, 0, 0)


def test_a_pointer_inside_a_struct_is_named(cpu, module):
    kernel = module.kernel("through_struct", "struct Pair { int* first; int* second; }; int index, Pair pair")
    message = failure(kernel[1, 1], 4, {"first": cpu.zeros(1, "i"), "second": cpu.zeros(4, "i")})
    assert "16-byte buffer of the pointer at byte 8 of argument 2 (pair)" in message


def test_freed_memory(cpu, module):
    address = cpu.backend.allocate(128)
    cpu.backend.free(address)
    message = failure(module.kernel("shifted_copy", COPY)[1, 32], rc.ptr(address), cpu.zeros(32, "f"), 0, 0)
    assert "read of 4 bytes in freed memory" in message
    assert "freed 128-byte buffer of argument 1 (from)" in message


def test_null_and_host_pointers(cpu, module):
    copy, host = module.kernel("shifted_copy", COPY)[1, 32], np.zeros(32, "f")
    assert "null pointer" in failure(copy, rc.ptr(0), cpu.zeros(32, "f"), 0, 0)
    assert "in no device allocation" in failure(copy, rc.ptr(host.ctypes.data), cpu.zeros(32, "f"), 0, 0)


@pytest.mark.parametrize(("offset", "problem"), [(4, "misaligned read of 16"), (16, "out-of-bounds read of 16")])
def test_a_wide_access_is_checked_whole(cpu, module, offset, problem):
    kernel = module.kernel("wide_read", "const void* from, void* to, int offset")
    message = failure(kernel[1, 1], cpu.zeros(31, "u1"), cpu.zeros(4, "f"), offset)
    assert problem in message
    assert f"at byte {offset} of the 31-byte buffer of argument 1" in message


@pytest.mark.parametrize(("index", "address"), [(1, 128), (-1, -4)])
def test_shared_memory_has_bounds(cpu, module, index, address):
    message = failure(module.kernel("shared_index", "int* out, int index")[2, 32, 128], cpu.zeros(1, "i"), index)
    assert f"out-of-bounds write of 4 bytes at shared address {address}; the block has 128 bytes" in message


def test_local_memory_has_bounds(cpu, module):
    message = failure(module.kernel("local_index", "int* out, int index")[1, 2], cpu.zeros(1, "i"), 4)
    assert "at local address 16; the thread has 16 bytes" in message


def test_variables_have_bounds_and_constants_are_read_only(module):
    assert "16-byte buffer of the variable counters" in failure(module.kernel("variable_index", "int index")[1, 1], 4)
    limits = rc.ptr(module.variable("limits"))
    assert "in constant memory" in failure(module.kernel("write_through", "int* pointer")[1, 1], limits)


MISTAKES = {
    "read_after_write": "reads address .* another thread wrote",
    "write_after_read": "writes address .* another thread read",
    "write_after_broadcast": "writes address 0, which another thread read",
    "write_with_write": "writes address 0, which another thread wrote",
    "write_after_write": "writes address .* another thread wrote",
    "within_a_warp": "race in shared memory",
    "across_warps": "race in shared memory",
    "overlapping_widths": "reads address 4,",
    "in_one_block_only": r"race in shared memory.*block \(2, 0, 0\)",
    "atomic_after_write": "updates address 0, which another thread wrote",
    "read_after_atomic": "reads address 0, which another thread wrote",
    "copy_not_awaited": "an asynchronous copy may still be writing",
    "barrier_before_wait": "reads address .* another thread wrote",
    "barrier_in_each_branch": "barrier cannot complete: other threads of this warp wait at another",
    "different_barriers": "cannot complete: 32 threads wait for all threads on barrier 0 .* on barrier 1",
    "barrier_of_too_many": "cannot complete: 64 threads wait for 96 threads on barrier 1",
    "shuffle_of_absent_lanes": "cannot complete: 48 threads wait .* 16 threads wait for their warp",
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_reported_and_its_repair_is_not(cpu, module, name):
    launch = module.kernel(name, "int* out, bool fixed")[3, 64]
    assert re.search(MISTAKES[name], failure(launch, cpu.zeros(65, "i"), False), re.DOTALL)
    launch(cpu.zeros(65, "i"), True)


def test_a_race_names_both_sides(cpu, module):
    message = failure(module.kernel("read_after_write", "int* out, bool fixed")[1, 64], cpu.zeros(64, "i"), False)
    ours, theirs = message.split("against")
    assert "thread (0, 0, 0)" in ours
    assert source_line("the second access") in ours
    assert "thread (63, 0, 0)" in theirs
    assert source_line("the first access") in theirs


def test_the_race_check_can_be_turned_off(cpu, module, monkeypatch):
    monkeypatch.setenv("RAWCONV_CPU_RACES", "0")
    out = cpu.zeros(64, "i")
    module.kernel("read_after_write", "int* out, bool fixed")[1, 64](out, False)
    assert out.numpy().tolist() == list(range(63, -1, -1))


def test_an_endless_loop_can_be_interrupted(cpu, module):
    launch, flag = module.kernel("endless", "int* flag")[2, 32], cpu.zeros(1, "i")
    launch(cpu.array(np.ones(1, "i")))
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt) as caught:
            launch(flag)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert "endless was interrupted at PTX line" in caught.value.__notes__[0]
    assert source_line("the loop") in caught.value.__notes__[0]


def test_endless_recursion(cpu, module):
    assert "stack overflow" in failure(module.kernel("overflow", "int* out")[1, 1], cpu.zeros(1, "i"))


def test_assert_and_trap(module):
    message = failure(module.kernel("asserting", "int limit")[1, 8], 5)
    assert "assertion 'threadIdx.x < limit' failed" in message
    assert "thread (5, 0, 0)" in message
    assert "trap\n  in block (0, 1, 0), thread (0, 0, 2)" in failure(module.kernel("trapping")[(2, 2), (2, 2, 3)])


def test_printf(module, capsys):
    module.kernel("printing")[1, 32]()
    assert capsys.readouterr().out == "".join(f"{number}| 1.50|ab  |10000000000|z|  7|%\n" for number in (-1, -2))


def test_reads_of_an_input_are_remembered_once_there_are_too_many_to_list(cpu, monkeypatch):
    monkeypatch.setattr("rawconv.cpu.machine.checks.shadow._MOST_LISTED_READS", 0)
    source = 'extern "C" __global__ void move(int* y, int n) { y[threadIdx.x] = y[threadIdx.x + n] + 1; }'
    move = cpu.load(rc.compile(source, target="sm_80")).kernel("move", "int* y, int n")[1, 64]
    for distance, kinds in ((0, []), (63, ["global-race"]), (64, [])):
        with rc.sanitize(check=False) as findings:
            move(cpu.zeros(128, "i"), distance)
        assert [finding.kind for finding in findings] == kinds
