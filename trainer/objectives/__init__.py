"""What a step trains on, and what that costs. An objective knows nothing of the method."""
