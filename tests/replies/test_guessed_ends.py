"""`from_response` guesses where long routing text ends. A wrong guess must never change the outcome."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from wire import WHOLE_FORMS, assert_rows, body, chat, rows, sglang, with_filler

LAYOUT = rx.MoeLayout(6, 4, 64)
IDS = rows(3_000, LAYOUT)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("gap", range(0, 132, 4))
def test_two_texts_with_little_between_them(gap, window):
    """For one of these gaps, both texts and what lies between are as long as whole rows."""
    meta_info = {"prompt_tokens": 1, "completion_tokens": len(IDS)}
    raw = body(
        [{"meta_info": {**meta_info, "routed_experts": sglang(ids)}, "text": "x" * gap} for ids in (IDS, IDS[::-1])]
    )
    for choice, ids in enumerate((IDS, IDS[::-1])):
        got = rx.from_response(raw, choice=choice, layout=LAYOUT, max_seq_len=window)
        assert_rows(got, with_filler(ids)[:window], padding=int(window is None))


@given(
    st.sampled_from(["vllm", "prime", "sglang", "nemo"]),
    st.integers(0, 90_000),
    st.sampled_from([b'"', b'","":"', b"\\/", b"\\u0041"]),
    st.none() | st.integers(0, 3_000),
)
def test_a_quote_or_an_escape_within_the_guess(form, offset, inserted, window):
    raw = bytearray(body(chat(1, len(IDS), WHOLE_FORMS[form](IDS))))
    offset += raw.index(b"routed_experts") + 500
    raw[offset : offset + len(inserted)] = inserted
    with pytest.raises(ValueError) as parsed_first:  # noqa: PT011
        rx.from_response(json.loads(raw), layout=LAYOUT, max_seq_len=window)
    with pytest.raises(parsed_first.type if issubclass(parsed_first.type, rx.RoutingError) else rx.FormatError):
        rx.from_response(bytes(raw), layout=LAYOUT, max_seq_len=window)


@given(st.lists(st.sampled_from(["0", "7", "10", "123456", ",", ",", ",", " ", "-"]), max_size=12), st.integers(0, 240))
def test_token_ids_are_counted_as_json_counts_them(parts, lead):
    text = f"[{'5,' * (lead // 2)}{''.join(parts)}]"
    try:
        count = len(json.loads(text))
    except ValueError:
        with pytest.raises(rx.FormatError):
            rx.from_response(f'{{"token_ids":{text}}}')
    else:
        ids = json.dumps(np.ones((count + 1, 1, 1), int).tolist())
        assert (
            len(rx.from_response(f'{{"prompt_ids":{text},"completion_ids":[1,2],"routed_experts":{ids}}}')) == count + 2
        )
