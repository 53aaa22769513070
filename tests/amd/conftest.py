"""Two folders are not for an ordinary run: test_real_hip.py starts them in a process of their own."""

import os


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "on_hip" and not os.environ["RAWCONV_DEVICE"].startswith("hip"):
        return True
    if collection_path.name == "on_stand_in" and not config.pluginmanager.has_plugin("tests.amd.rig.plugin"):
        return True
    return None
