"""Images for a model: its processor, its vision tower, a cache of its features, and their way to the decoder."""
