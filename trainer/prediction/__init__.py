"""Commands that write a table: `predict` and `audit`."""
