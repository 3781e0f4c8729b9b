"""Losses, search and measures for models that rank all items."""
