"""Typed settings, parsed once at the edge. Nothing here imports torch."""
