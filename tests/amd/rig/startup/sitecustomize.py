"""On PYTHONPATH under the rig, so that a Python which a test starts gets the stand-in too, just before it loads HIP."""

import sys


def _before_loading(event, arguments):
    if event == "ctypes.dlopen" and "libamdhip64" in str(arguments[0]):
        from tests.amd.rig import stand_in

        stand_in.attach()


sys.addaudithook(_before_loading)
