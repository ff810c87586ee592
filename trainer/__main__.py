"""`python -m trainer`, which is how the launcher starts its workers."""

from trainer.cli import main

raise SystemExit(main())
