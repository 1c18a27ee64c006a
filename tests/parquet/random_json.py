"""Seeded values for `extra`, whose kinds mostly hold from one sample to the next, and sometimes change."""

SCALARS = [
    [None],
    [True, False],
    [0, 1, -7, 2**53],
    [2**53 + 1, 2**62 + 1, -(2**63), 2**63, 2**64 - 1, 10**30],
    [0.5, 1.0, -0.0, 1e300, float("inf"), float("nan")],
    ["", "a", "1", "null", "NaN", "回\0", '{"a": 1}'],
    ["a", "\ud83d"],
]
KEYS = ["a", "b", "role", "x.y", "$float", "token_ids"]


def random_maker(random, levels):
    """A function that makes values of one kind, with a few of another."""
    if levels and random.random() < 0.3:
        member = random_maker(random, levels - 1)
        makers = [lambda: [member() for _ in range(random.randrange(3))]]
    elif levels and random.random() < 0.4:
        fields = {key: random_maker(random, levels - 1) for key in random.sample(KEYS, random.randrange(3))}
        makers = [lambda: {key: field() for key, field in fields.items()}]
    else:
        scalars = random.choice(SCALARS)
        makers = [lambda: random.choice(scalars)]
    if random.random() < 0.3:
        makers = [*makers * 3, random_maker(random, max(0, levels - 1))]
    return lambda: random.choice(makers)()


def random_extras(random):
    makers = {f"key{number}": random_maker(random, 3) for number in range(10)}
    return [{key: make() for key, make in makers.items() if random.random() < 0.8} for _ in range(5)]


def assert_equal(got, expected):
    """Equal in type too, at any depth, except that an int may have become the float that equals it."""
    assert type(got) is type(expected) or (type(got), type(expected)) == (float, int), (got, expected)
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            assert_equal(got[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_equal(*pair)
    else:
        assert got == expected or (got != got and expected != expected)
