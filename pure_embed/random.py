"""Random numbers as pure functions of a key, as in `jax.random`: the same compiled, under vmap and on any device."""

from ._random.distributions import bernoulli, categorical, normal, permutation, randint, uniform
from ._random.keys import fold_in, key, split
from ._random.redirect_torch import using

__all__ = [
    "bernoulli",
    "categorical",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
    "using",
]
