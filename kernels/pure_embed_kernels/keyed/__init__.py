"""A back end for keyed tables. It translates keys to rows, on which the device's own kernels then run."""
