"""Whole programs: `python -m pure_embed.examples.ratings`, `clicks` and `sequences`."""
