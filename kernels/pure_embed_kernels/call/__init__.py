"""What an operator is told, and what a back end must do with it."""
