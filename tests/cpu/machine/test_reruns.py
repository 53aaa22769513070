"""A read of unwritten memory is a finding if other bytes there would change what the kernel does."""

import pytest

import rawconv as rc

USES = {
    "discarded": "y[t] = (word + t) * (n - 32) + t;",
    "largest": "y[t] = max(word, 1000);",
    "least": "y[t] = min(word, -1000);",
    "zero": "y[t] = word == 0;",
    "difference": "y[t] = word - s[32 + (t ^ 1)];",
    "only_then_stored": "if (word > 0) y[t] = 1;",
    "index": "y[t] = y[max(word, t)];",
    "endless": "while (word > 0) word = word * (n - 31);\n y[t] = word * (n - 32);",
    "printed": 'if (t == 0) printf("%d", word);',
}
KERNEL = """extern "C" __global__ void NAME(int* y, int n) {
  __shared__ int s[64];
  int t = threadIdx.x;
  s[t] = t;
  __syncthreads();
  int word = s[n + t];
  atomicAdd(y + 32, 1);
  USE
}
"""


@pytest.fixture(scope="module")
def module(cpu):
    source = "".join(KERNEL.replace("NAME", name).replace("USE", use) for name, use in USES.items())
    return cpu.load(rc.compile(source.replace('printf("%d", word)', 'printf("%d", word + t + n)'), target="sm_80"))


@pytest.mark.parametrize("name", USES)
def test_only_a_read_that_matters_is_found(cpu, module, name, capsys):
    kernel, plain, checked = module.kernel(name, "int* y, int n")[1, 32], cpu.zeros(33, "i"), cpu.zeros(33, "i")
    kernel(plain, 32)
    printed = capsys.readouterr().out
    with rc.sanitize(check=False) as findings:
        kernel(checked, 32)
    assert {finding.kind for finding in findings} == (set() if name == "discarded" else {"uninitialised"})
    assert (checked.numpy().tolist(), capsys.readouterr().out) == (plain.numpy().tolist(), printed)


def test_it_is_named_with_the_fault_that_it_leads_to(cpu):
    source = KERNEL.replace("NAME", "wild").replace("USE", "y[word + 1000] = 1;")
    kernel = cpu.load(rc.compile(source, target="sm_80")).kernel("wild", "int* y, int n")
    with pytest.raises(rc.KernelError, match=r"out-of-bounds(?s:.*)Before that, .* nothing has written"), rc.sanitize():
        kernel[1, 32](cpu.zeros(33, "i"), 32)
