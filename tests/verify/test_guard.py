import ctypes
import os
import threading

import numpy as np
import pytest

import rawconv as rc
from rawconv.verify import worker
from rawconv.verify.case import arguments
from tests.verify import kernels
from tests.verify.kernels import N, integers, launcher


def test_results_are_those_of_one_launch(device, saxpy):
    x, y = device.array(integers()), device.array(integers(seed=1))
    report = rc.guard(saxpy, 2.0, x, y, N, inout=["y"])
    assert report
    assert np.array_equal(y.numpy(), 2 * integers() + integers(seed=1))
    assert np.array_equal(report.output("y"), y.numpy())


def test_an_array_in_a_wrapper_is_guarded_as_one_in_a_dict(device):
    source = "struct Row { int* at; }; __global__ void spill(Row row) { row.at[threadIdx.x] = 1; }"
    spill = device.load(rc.compile(source, target=device)).kernel("spill", "struct Row { int* at; }; Row row")[1, 5]
    short, spelled = (rc.guard(spill, wrap(device.zeros(4, "i")), check=False) for wrap in (lambda a: a, dict_of_at))
    assert not short and str(short) == str(spelled) and "row.at" in str(short)


def dict_of_at(array):
    return {"at": array}


def test_numpy_arrays_and_keywords_are_taken(saxpy):
    y = np.ones(2 * N, "f")
    rc.guard(saxpy, 2.0, integers(), kwargs={"y": y[::2], "n": N})
    assert np.array_equal(y[::2], 2 * integers() + 1)
    assert (y[1::2] == 1).all()


def test_a_failure_raises_and_spares_the_neighbours(device, saxpy):
    whole = device.zeros(N + 10, "f")
    with pytest.raises(rc.VerificationError, match=r"y \(argument 3\) was written past its end: 3 elements") as raised:
        rc.guard(saxpy, 2.0, integers(N + 3), whole[:N], N + 3)
    assert raised.value.report.kinds == ("overrun",)
    assert not whole.numpy()[N:].any()


@pytest.mark.parametrize("length", [1, 2, 3, 4, 255, 256])
def test_one_canary_byte_copied_over_another_shows(module, length):
    launch = launcher(module, "copy_bytes", "const char* x, char* y, int n")
    assert "overrun" in rc.guard(launch, np.ones(length, "i1"), np.ones(length, "i1"), length + 1, check=False).kinds


def test_an_output_may_hold_the_poison_legitimately(module):
    launch = launcher(module, "copy_bytes", "const char* x, char* y, int n")
    assert rc.guard(launch, np.arange(256).astype("i1"), np.zeros(256, "i1"), 256, outputs=["y"], runs=1).runs == 2


def test_only_outputs_are_poisoned(saxpy):
    y = np.zeros(N, "f")
    assert rc.guard(saxpy, 1.0, integers(), y, N, scratch=["y"])
    assert np.array_equal(y, integers())
    assert rc.guard(saxpy, 1.0, integers(), y, N, outputs=["y"], check=False).kinds == ("output-read",)


def test_strided_views_guard_their_gaps(device, copy):
    whole = device.zeros(2 * N, "f")
    assert rc.guard(copy, integers(), rc.ptr(whole[::2]), N, 1, 2, outputs=["y"])
    assert np.array_equal(whole.numpy().reshape(N, 2), np.stack([integers(), np.zeros(N)], axis=1))
    report = rc.guard(copy, integers(), rc.ptr(whole[::2]), N, 1, 1, outputs=["y"], check=False)
    assert {"gap-written", "unwritten"} <= set(report.kinds)
    assert not whole.numpy()[1::2].any()


def test_interleaved_input_and_output_are_told_apart(device, copy):
    whole = device.array(integers(2 * N))
    report = rc.guard(copy, rc.ptr(whole[::2]), rc.ptr(whole[1::2]), N, 2, 2, outputs=["y"])
    assert report.notes == ()
    assert np.array_equal(whole.numpy()[1::2], integers(2 * N)[::2])


def test_an_output_in_place_is_not_poisoned(device, copy):
    x = device.array(integers())
    assert "not poisoned" in str(rc.guard(copy, x, x, N, 1, 1, outputs=["y"]))
    assert np.array_equal(x.numpy(), integers())


@pytest.mark.parametrize("isolate", [False, True])
def test_alignment_and_aliasing_are_kept(device, module, isolate):
    whole, out = device.zeros(1000, "i1"), np.zeros(2, "i8")
    rc.guard(launcher(module, "distance", threads=1), whole[37:500], whole[100:], out, outputs=[2], isolate=isolate)
    assert out.tolist() == [63, 37]


def test_an_end_pointer_moves_with_its_buffer(device, module):
    x, y = device.array(integers(8)), np.zeros(1, "f")
    rc.guard(launcher(module, "sum_range", threads=1), x, rc.ptr(x.address + x.nbytes), y, outputs=[y])
    assert y[0] == integers(8).sum()


def test_buffers_in_structs_are_guarded_by_name(device, module):
    launch = launcher(module, "fan_out", kernels.JOB)
    job = {"source": integers(), "n": N, "targets": [np.zeros(N, "f"), np.zeros(N, "f")]}
    assert rc.guard(launch, job, outputs=["job.targets"], expected={"job.targets[1]": -integers()})
    job["targets"][1] = np.zeros(N - 1, "f")
    with pytest.raises(rc.VerificationError, match=r"overrun: job.targets\[1\] \(argument 1\)"):
        rc.guard(launch, job, outputs=["job.targets"])


def test_pointers_in_a_ctypes_struct_are_followed(device, module):
    class Job(ctypes.Structure):
        _fields_ = (("source", ctypes.c_void_p), ("n", ctypes.c_int), ("targets", ctypes.c_void_p * 2))

    x, first, second = device.array(integers()), device.zeros(N, "f"), device.zeros(N - 1, "f")
    job = Job(x.address, N, (first.address, second.address))
    with pytest.warns(UserWarning, match=r"argument 1 \(byte \d+\) is a raw address"):
        assert rc.guard(launcher(module, "fan_out"), job, check=False).kinds == ("overrun",)
    assert np.array_equal(first.numpy(), integers())


def test_a_raw_address_is_owned_up_to(device, saxpy):
    y = device.zeros(N, "f")
    with pytest.warns(UserWarning, match=r"y \(argument 3\) is a raw address"):
        report = rc.guard(saxpy, 1.0, integers(), rc.ptr(y.address), N)
    assert "hides its buffer" in str(report)
    assert np.array_equal(y.numpy(), integers())


def test_an_address_passed_as_a_number_is_owned_up_to(device, module):
    x = device.array(integers())
    with pytest.warns(UserWarning, match="argument 1 is a raw address"):
        rc.guard(launcher(module, "copy"), x.address, np.zeros(N, "f"), N, 1, 1, outputs=[1], expected=integers())


def test_a_structs_padding_need_not_be_written(module):
    padded = np.zeros(N, np.dtype({"names": ["value"], "formats": ["f4"], "itemsize": 8}))
    assert rc.guard(launcher(module, "copy"), integers(), padded, N, 1, 2, outputs=[1])
    assert np.array_equal(padded["value"], integers())


def test_a_raw_address_of_another_librarys_memory_is_followed(device, saxpy):
    x = device.array(integers())  # made first, since a driver gives a freed address to the next allocation
    address = device.backend.allocate(4 * (N - 1))
    with pytest.warns(UserWarning, match="its whole allocation was taken"):
        report = rc.guard(saxpy, 1.0, integers(), rc.ptr(address), N, check=False)
    assert report.kinds == ("overrun",)
    device.backend.free(address)
    with pytest.raises(rc.ArgumentError, match="raw address"):
        rc.guard(saxpy, 1.0, x, rc.ptr(address), N, isolate=True)


def test_results_that_differ_between_runs(device):
    launch = launcher(device.load(kernels.code()), "take_ticket", threads=1)
    assert rc.guard(launch, np.zeros(1, "i4"), outputs=[0], check=False).kinds == ("nondeterministic",)
    assert rc.guard(launch, np.zeros(1, "i4"), outputs=[0], deterministic=False)


def test_variables_that_were_asked_for_are_restored_between_runs(device):
    module = device.load(kernels.code())
    tickets, y = module.variable("tickets", "int32").copy_from([41]), np.zeros(1, "i4")
    rc.guard(launcher(module, "take_ticket", threads=1), y, outputs=[0])
    assert y[0] == tickets.numpy()[0] == 42


def test_torch_tensors_are_guarded_in_place(device, saxpy):
    torch = pytest.importorskip("torch")
    place = "cpu" if device.info.emulated else f"cuda:{device.info.index}"
    x, y = torch.ones(N, device=place), torch.ones(N, device=place)
    rc.guard(saxpy, 2.0, x, y, N, inout=[y], expected=3 * x)
    assert y.sum().item() == 3 * N


def test_other_threads_launch_undisturbed_while_a_call_is_recorded(device, saxpy):
    x, other = device.array(integers()), device.zeros(N, "f")

    class Meddling:
        name, params, on = "meddling", saxpy.params, None

        def __call__(self, *args):
            thread = threading.Thread(target=saxpy, args=(1.0, x, other, N))
            thread.start()
            thread.join()
            saxpy(*args)

    Meddling.device = device
    assert set(rc.guard(Meddling(), 1.0, x, np.zeros(N, "f"), N).outputs) == {"y"}
    assert np.array_equal(other.numpy(), integers())


def test_empty_buffers_and_grids(module, saxpy):
    assert rc.guard(saxpy, 1.0, np.zeros(0, "f"), np.zeros(0, "f"), 0, outputs=["y"])
    idle = module.kernel("saxpy", kernels.SAXPY).launcher(0, 128)
    assert rc.guard(idle, 1.0, integers(), np.zeros(N, "f"), N, outputs=["y"], check=False).kinds == ("unwritten",)


def test_guarding_leaks_no_memory(device, saxpy):
    x, y = device.array(integers()), device.zeros(N, "f")
    before = set(device.allocations)
    rc.guard(saxpy, 1.0, x, y, N)
    rc.guard(saxpy, 1.0, integers(), np.zeros(N, "f"), N)
    assert set(device.allocations) <= before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"outputs": ["z"]}, r"no buffer 'z'. Its buffers: x \(position 1\), y \(position 2\)"),
        ({"outputs": ["x"]}, "is const"),
        ({"outputs": ["y"], "scratch": [2]}, "both output and scratch"),
        ({"timeout": 0}, "above 0"),
        ({"fence": 3}, "power of two"),
        ({"runs": 0}, "1 or more"),
    ],
)
def test_bad_options_are_refused(saxpy, options, words):
    with pytest.raises(rc.ArgumentError, match=words):
        rc.guard(saxpy, 1.0, integers(), np.zeros(N, "f"), N, **options)


def test_a_kernel_is_no_launcher(saxpy):
    with pytest.raises(rc.ArgumentError, match=r"kernel\[grid, block\]"):
        rc.guard(saxpy.kernel, 1.0)


def test_a_fence_makes_a_harmless_stray_read_fault_and_the_caller_lives_on(device, module):
    peek, x, y = launcher(module, "peek", "const float* x, float* y, int at", threads=1), integers(64), np.ones(1, "f")
    assert rc.guard(peek, x, y, 64, outputs=["y"])
    assert rc.guard(peek, x, y, 63, outputs=["y"], fence=True)
    with pytest.raises(rc.KernelError, match=r"(?s)peek.*can go on") as raised:
        rc.guard(peek, x[:61], y, 61, outputs=["y"], fence=4)
    assert "cannot use" not in str(raised.value)
    assert rc.guard(peek, x, y, 0, outputs=["y"], expected=np.zeros(1, "f"), check=False)


def test_a_worker_that_dies_is_named_and_replaced():
    with worker.Worker() as process:
        first = process.call(os.getpid, name="k", timeout=1)
        with pytest.raises(rc.KernelError, match=r"k: its worker died \(exit status 7\)"):
            process.call(os._exit, 7, name="k", timeout=1)
        second = process.call(os.getpid, name="k", timeout=1)
    assert len({first, second, os.getpid()}) == 3
    with pytest.raises(ProcessLookupError):
        os.kill(second, 0)


def test_a_check_with_no_force_warns(saxpy):
    with pytest.warns(UserWarning, match="zero-reference"):
        rc.guard(saxpy, 0.0, integers(), np.zeros(N, "f"), N, expected=np.zeros(N, "f"))


def test_a_tolerance_needs_something_to_compare_with(saxpy):
    with pytest.raises(rc.ArgumentError, match="no expected result"):
        rc.guard(saxpy, 2.0, integers(), np.zeros(N, "f"), N, rtol=1e-3)


def test_counts_may_be_numpy_numbers(saxpy):
    assert rc.guard(saxpy, 2.0, integers(), np.zeros(N, "f"), N, runs=np.int64(4)).runs == 4
    assert worker.deadline(np.float32(2)) == 2


def test_a_fault_names_a_kernel_whose_name_is_in_the_drivers_words():
    fault = rc.KernelError("an illegal address was met")
    fault.add_note("advice")
    named = arguments.naming("add", arguments.naming("add", fault))
    assert (str(named), named.__notes__) == ("add: an illegal address was met", ["advice"])


def fault_with_advice():
    fault = rc.KernelError("it faulted")
    fault.add_note("this process is ruined")
    raise fault


def test_advice_for_the_worker_does_not_reach_the_caller():
    with worker.Worker() as process, pytest.raises(rc.KernelError, match=r"it faulted\n.*can go on") as caught:
        process.call(fault_with_advice, name="kernel", timeout=10)
    assert not hasattr(caught.value, "__notes__")
