"""Loading, scoring, generating from and saving a causal language model."""
