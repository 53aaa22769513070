"""The estimate behind the refusal of large problems, against the work that the emulator really does for them."""

import pytest

import rawconv as rc
from rawconv.cpu.ptx.scheduling.scheduler import Scheduler
from rawconv.cpu.speed import emulation_seconds

# What docs/cpu.md gives for an instruction, and for each thread that runs it.
INSTRUCTION_SECONDS = 3e-6
THREAD_SECONDS = 1 / 125e6
PROBLEMS = [
    rc.ConvProblem(1, 256, 1, (3, 3), (3, 3)),
    rc.ConvProblem(1, 1, 1, (64, 64), (15, 15)),
    rc.ConvProblem(1, 64, 64, (7, 7), (7, 7), groups=64),
    rc.ConvProblem(1, 64, 64, (30, 30), (3, 3)),
    rc.GemmProblem(m=1, n=1, k=1024, dtype="fp32"),
    rc.ConvProblem(1, 64, 64, (14, 14), (3, 3), stride=(2, 2), direction="data"),
    rc.ConvProblem(2, 32, 64, (16, 16), (3, 3), direction="weights"),
]


@pytest.fixture
def executed(monkeypatch):
    """The instructions and the threads of each basic block that runs."""
    counts, run_block = [], Scheduler.run_block

    def counting(scheduler, group):
        instructions = sum(len(step.run or [step]) for step in group.block.node.code)
        counts.append((instructions, group.batch.blocks * group.batch.threads))
        run_block(scheduler, group)

    monkeypatch.setattr(Scheduler, "run_block", counting)
    return counts


@pytest.mark.parametrize("name", ["cpu", "cpu:sm_90"])
@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.label)
def test_the_estimate_follows_the_instructions_that_run(name, executed, problem):
    cpu = rc.Device(name)
    x, w = cpu.zeros(problem.x_shape, problem.dtype), cpu.zeros(problem.w_shape, problem.dtype)
    rc.plan(problem, cpu)(x, w, cpu.empty(problem.y_shape, problem.out_dtype))
    counted = sum(count * (INSTRUCTION_SECONDS + threads * THREAD_SECONDS) for count, threads in executed)
    assert counted / 5 < emulation_seconds(problem) < counted * 5
