"""The checks of `tunecrate doctor`."""
