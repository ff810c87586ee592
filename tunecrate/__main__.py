"""`python -m tunecrate` is the command line."""

from trainer.cli import main

raise SystemExit(main())
