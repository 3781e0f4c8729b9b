"""What has changed between two states: `diff` finds it, and `patch` applies it."""
