"""Whole programs: `python -m pure_embed.examples.ratings` and `clicks`."""
