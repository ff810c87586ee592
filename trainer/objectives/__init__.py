"""Objectives: the examples of a step and their loss. An objective is independent of the method."""
