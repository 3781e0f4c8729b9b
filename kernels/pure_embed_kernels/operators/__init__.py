"""Whole calls: the operators that graphs hold, and the same calls on real tensors."""
