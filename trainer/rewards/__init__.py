"""Functions that score an answer, for `grpo --reward` and `eval --metric`."""
