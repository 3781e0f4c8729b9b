"""`diff` finds what has changed between two states, and `patch` applies that change."""
