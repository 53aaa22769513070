"""Run a command with the real libamdhip64 and no GPU: python -m tests.amd.rig pytest tests/runtime"""

import os
import sys

from tests.amd.rig.installation import emulating_environment

os.execvpe(sys.argv[1], sys.argv[1:], emulating_environment())
