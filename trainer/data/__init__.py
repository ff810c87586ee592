"""Rows to tokens: read, shape, render and mask, cache, sample."""
