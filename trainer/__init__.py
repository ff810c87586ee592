"""tunecrate: a reproducible appliance for fine-tuning language models."""

from trainer import compat, hub_kernels

__version__ = "1.1.0"

hub_kernels.guard_bitsandbytes()
compat.install()
