"""The training loop and the machine under it."""
