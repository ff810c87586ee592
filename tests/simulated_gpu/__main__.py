"""Run Python on simulated GPUs: python -m tests.simulated_gpu --cards 2 -- entrypoint.py lora ..."""

import argparse
import os
import sys

from tests import simulated_gpu

parser = argparse.ArgumentParser("python -m tests.simulated_gpu", description=__doc__)
parser.add_argument("--cards", dest=simulated_gpu.CARDS, choices="1234", help="default: 1")
parser.add_argument("--capability", dest=simulated_gpu.CAPABILITY, metavar="X.Y", help="default: 9.0; a T4 has 7.5")
parser.add_argument("--memory", dest=simulated_gpu.MEMORY, metavar="GIB", help="of each card; default: 80")
parser.add_argument(
    "--kernels",
    dest=simulated_gpu.KERNELS,
    choices=("interpreted", "plain"),
    help="default: interpreted; plain is quicker",
)
parser.add_argument("arguments", nargs="+", help="for Python, after --")
chosen = vars(parser.parse_args())
if reason := simulated_gpu.unavailable_reason():
    parser.error(reason)
arguments = chosen.pop("arguments")
settings = {name: value for name, value in chosen.items() if value}
os.execve(sys.executable, [sys.executable, *arguments], os.environ | simulated_gpu.environment() | settings)
