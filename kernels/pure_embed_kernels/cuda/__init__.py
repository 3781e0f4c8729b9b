"""The CUDA back end, in Triton. No kernel is waited for, so bad ids are masked, counted and reported later."""
