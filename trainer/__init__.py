"""tunecrate: a reproducible appliance for fine-tuning language models."""

__version__ = "1.1.0"
