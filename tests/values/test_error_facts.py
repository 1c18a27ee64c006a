import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import routed_experts as rx
from routed_experts._values.errors import ADVICE
from wire import SMALL, chat, one_layer, rows, vllm

FIELD = "choices[0].routed_experts"


@pytest.mark.parametrize(
    ("call", "facts"),
    [
        (lambda: rx.from_response(chat(3, 2, vllm(rows(2)))), (FIELD, 4, 2, None)),
        (lambda: rx.decode(one_layer([1, 2], [9, 1]), layout=SMALL), ("payload", None, 9, 1)),
        (lambda: rx.decode(rows(2), layout=rx.MoeLayout(3, 2, 8)), ("payload", (3, 2), (1, 2), None)),
        (lambda: rx.decode(rows(2), max_bytes=7), ("max_bytes", 7, 8, None)),
        (lambda: rx.Sample([1, -5], None), ("token_ids", None, -5, 1)),
        (lambda: rx.loads("{"), (None, None, None, None)),
    ],
)
def test_errors_carry_their_facts_through_pickle(call, facts):
    with pytest.raises(rx.RoutingError) as caught:
        call()
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (type(error), error.args) == (caught.type, caught.value.args)
        assert (error.field, error.expected, error.got, error.position) == facts


def test_advice_is_kept_apart_from_the_problem():
    with pytest.raises(rx.FormatError) as caught:
        rx.decode("AAAA")
    for error in (pickle.loads(pickle.dumps(caught.value)), rx.FormatError("payload: no shape", remedy="layout")):
        assert (error.remedy, "layout=" in error.problem, "layout=" in str(error)) == ("layout", False, True)


def test_every_remedy_of_the_core_has_advice():
    source = "".join(path.read_text() for path in (Path(__file__).parents[2] / "rust").rglob("*.rs"))
    named = set(re.findall(r'remedy(?:: |\()"(\w+)"', source))
    assert named
    assert named <= ADVICE.keys()


def test_huge_rows_that_no_data_backs_are_refused():
    empty = {"data": "", "shape": [0, 2**28, 1]}
    for call in (rx.Trajectory().add, lambda a: rx.diff(a, a), lambda a: rx.from_response(chat(1, 0, a))):
        with pytest.raises(rx.LimitError):
            call(empty)


def test_a_mask_is_not_read_as_layer_numbers():
    with pytest.raises(TypeError):
        rx.MoeLayout(2, 2, 8, np.array([False, False]))
