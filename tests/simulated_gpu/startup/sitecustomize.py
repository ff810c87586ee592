"""Python imports this as it starts, where `simulated_gpu.environment()` has put this folder on its path."""

import sys

from tests import simulated_gpu

if "multiprocessing.resource_tracker" not in " ".join(sys.orig_argv):  # It would import torch for nothing.
    simulated_gpu.install()
