"""A few seeds of each generator of random programs. `make explore` runs many more."""

import pytest

import random_data
import random_derivatives
import random_graphs
import random_states
import random_steps


def seeds(quick, in_all):
    return [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= quick)) for seed in range(in_all)]


@pytest.mark.parametrize("seed", seeds(quick=30, in_all=150))
def test_states_equal_a_model_that_copies_everything(seed, tmp_path):
    random_states.check(seed, tmp_path)


@pytest.mark.parametrize("seed", seeds(quick=4, in_all=25))
def test_compiled_steps_equal_the_eager_loop(seed):
    random_steps.check(seed)


@pytest.mark.parametrize("seed", seeds(quick=8, in_all=60))
def test_derivatives_of_runs_equal_finite_differences(seed):
    random_derivatives.check(seed)


@pytest.mark.parametrize("seed", seeds(quick=200, in_all=2000))
def test_data_in_any_form_equals_plain_lists(seed):
    random_data.check(seed)


@pytest.mark.parametrize("seed", seeds(quick=15, in_all=200))
def test_fused_graphs_have_the_bits_of_eager_torch(seed):
    random_graphs.check(seed)
