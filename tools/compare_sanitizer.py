"""Run the gallery of planted bugs under compute-sanitizer on an H100, and print the table for docs/cpu.md.

    python -m tools.compare_sanitizer [--tools memcheck,racecheck] [--verdicts FILE]

The verdicts of each tool are kept in FILE, so the tools can run at different times. `--tools ""` only prints the table.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import rawconv as rc
from rawconv.storage import write_atomically
from tests.cpu.gallery.bugs import BUGS, FOLDER, launch

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
CASES = [(bug, fixed) for bug in BUGS for fixed in (False, True)]
_MARK = "### "
_COMPLAINT = re.compile(r"^=+ (?!COMPUTE-SANITIZER|\w+ SUMMARY|Target application)(\S.*)", re.MULTILINE)


def run_cases(first: int) -> None:
    """In one process, since the sanitizer is slow to start; until a fault ends the context."""
    device = rc.Device("cuda")
    for number in range(first, len(CASES)):
        print(f"{_MARK}{number}", flush=True)
        launch(device, *CASES[number])


def verdicts_of(tool: str) -> dict[str, str]:
    """The first line that the tool said of each case, or ""."""
    verdicts: dict[str, str] = {}
    while (first := len(verdicts)) < len(CASES):
        command = ["compute-sanitizer", "--tool", tool, "--print-limit", "0", "--show-backtrace", "no"]
        command += ["--padding", "256"] if tool == "memcheck" else []  # or an overrun lands in the next allocation
        command += ["--report-api-errors", "no", sys.executable, "-m", __spec__.name, "--from-case", str(first)]
        output = subprocess.run(command, capture_output=True, text=True, check=False)
        parts = output.stdout.split(_MARK)[1:]
        if not parts:
            sys.exit(f"compute-sanitizer ran no case:\n{output.stdout}{output.stderr}")
        for (bug, fixed), part in zip(CASES[first:], parts, strict=False):
            complaint = _COMPLAINT.search(part)
            verdicts[bug.name + " fixed" * fixed] = complaint[1][:100] if complaint else ""
        print(f"{tool}: {len(verdicts)} of {len(CASES)}", file=sys.stderr)
    return verdicts


def table(verdicts: dict[str, dict[str, str]]) -> str:
    rows = ["| Mistake | The CPU device's finding | compute-sanitizer |", "|---|---|---|"]
    for bug in BUGS:
        found = [
            tool + " (the twin too)" * bool(said[f"{bug.name} fixed"])
            for tool, said in verdicts.items()
            if said.get(bug.name)
        ]
        nothing = "none" if all(bug.name in said for said in verdicts.values()) else "not run"
        rows.append(f"| {bug.mistake} | {bug.kind} | {', '.join(found) or nothing} |")
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", default=",".join(TOOLS))
    parser.add_argument("--verdicts", type=Path, default=FOLDER / "sanitizer.json")
    parser.add_argument("--from-case", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.from_case is not None:
        run_cases(options.from_case)
        return
    verdicts = json.loads(options.verdicts.read_text()) if options.verdicts.exists() else {}
    for tool in filter(None, options.tools.split(",")):
        verdicts[tool] = verdicts_of(tool)
        write_atomically(options.verdicts, json.dumps(verdicts, indent=1).encode() + b"\n")
    print(table(verdicts))


if __name__ == "__main__":
    main()
