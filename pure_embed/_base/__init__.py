"""What every folder needs: errors, pytrees, checks of numbers, locks, tracing and tables of text."""
