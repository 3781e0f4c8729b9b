"""Searching hyperparameters: `sweep`, `tune` and their plots."""
