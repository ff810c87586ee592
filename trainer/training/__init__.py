"""A training run from start to end. Begin with `session.py`, which is the program."""
