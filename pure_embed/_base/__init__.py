"""What every folder needs: errors, pytrees, checks of numbers, locks and tables of text."""
