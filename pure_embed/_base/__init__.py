"""What every layer needs: errors, pytree nodes, marks for the compiler, and tables of text."""
