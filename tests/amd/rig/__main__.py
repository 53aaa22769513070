"""Run pytest on the real libamdhip64 with no GPU: python -m tests.amd.rig tests/runtime"""

import os
import sys

from tests.amd.rig.installation import environment

os.execve(sys.executable, [sys.executable, "-m", "pytest", "-p", "tests.amd.rig.plugin", *sys.argv[1:]], environment())
