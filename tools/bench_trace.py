"""What `rawconv trace` adds to a launch of PyTorch's. It needs an NVIDIA GPU."""

import subprocess
import sys
import tempfile

PROGRAM = """
import statistics, time, torch
x, runs = torch.zeros(1024, device="cuda"), []
for _ in range(11):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(2000):
        x + x
    runs.append((time.perf_counter() - start) / 2000)
print(f"{statistics.median(runs) * 1e6:.1f} us")
"""
TRACE = (sys.executable, "-m", "rawconv", "trace")

for title, prefix in {"untraced": (), "listed": TRACE, "left out": (*TRACE, "--kernel", "no such kernel")}.items():
    with tempfile.NamedTemporaryFile("w", suffix=".py") as program, tempfile.TemporaryFile() as listing:
        program.write(PROGRAM)
        program.flush()
        done = subprocess.run(
            [*prefix, sys.executable, program.name], stdout=subprocess.PIPE, stderr=listing, text=True
        )
    print(f"{title}: {done.stdout.strip()}")
