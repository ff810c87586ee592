"""Typed settings, parsed once from flags and recipes. Nothing here imports torch."""
