"""Compares samples in full. `Sample ==` looks only at tokens and routing."""

import numpy as np


def assert_same_sample(got, expected):
    assert got == expected
    for name in ("generated", "logprobs"):
        values, wanted = getattr(got, name), getattr(expected, name)
        assert (values is None) == (wanted is None), name
        np.testing.assert_array_equal(values, wanted, err_msg=name)
    np.testing.assert_equal(dict(got.extra), dict(expected.extra))


def assert_same_samples(got, expected):
    for pair in zip(got, expected, strict=True):
        assert_same_sample(*pair)
