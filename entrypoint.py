"""The image's entrypoint: the same program as the `tunecrate` script."""

from trainer.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
