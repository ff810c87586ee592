"""The teacher of `distill`: how it is asked, and how its answers become the student's tokens."""
