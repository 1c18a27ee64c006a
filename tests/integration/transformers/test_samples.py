"""`force(samples)` and `force(capture)` find each token's row from the model's own call."""

import numpy as np
import pytest
import torch
from training import as_samples, on_device, on_host, random_ids, random_tokens, run, uneven_samples
from weight_rules import experts_used

import routed_experts as rx


def lay_out(samples, lines):
    """Each line is a list of (sample, tokens), with None for padding. Also gives each cell's (sample, position)."""
    cells = [[(sample, position) for sample, tokens in line for position in range(tokens)] for line in lines]
    tokens = [[1 if sample is None else int(samples[sample].token_ids[at]) for sample, at in line] for line in cells]
    mask = [[int(sample is not None) for sample, _ in line] for line in cells]
    return on_device(tokens), on_device(mask), cells


WITH_OR_WITHOUT_MASK = {
    "right padding": [[(0, 7), (None, 1)], [(1, 4), (None, 4)], [(2, 5), (None, 3)]],
    "truncated": [[(0, 5)], [(1, 4), (None, 1)], [(2, 5)]],
    "packed": [[(0, 7), (1, 4), (2, 5)]],
    "packed, with a tail": [[(0, 7), (1, 4), (2, 5), (None, 4)]],
    "packed in two lines": [[(0, 7), (1, 4)], [(2, 5), (None, 6)]],
    "packed, with room to spare": [[(0, 7), (None, 5)], [(1, 4), (2, 5), (None, 3)]],
}
WITH_MASK = {
    "both sides": [[(None, 1), (0, 7)], [(None, 2), (1, 4), (None, 2)], [(None, 3), (2, 5)]],
    "prefixes": [[(0, 3), (None, 2)], [(None, 5)], [(None, 1), (2, 4)]],
    "packed, with gaps": [[(None, 1), (0, 7), (None, 1), (1, 4), (2, 5), (None, 2)]],
}
LAYOUTS = [(name, True) for name in WITH_MASK | WITH_OR_WITHOUT_MASK] + [(name, False) for name in WITH_OR_WITHOUT_MASK]


@pytest.mark.parametrize(("name", "has_mask"), LAYOUTS)
def test_each_token_gets_its_own_row(model, replay, name, has_mask):
    samples = uneven_samples(replay.layout)
    tokens, mask, cells = lay_out(samples, (WITH_MASK | WITH_OR_WITHOUT_MASK)[name])
    used, expected = experts_used(model, replay, samples, tokens, attention_mask=mask if has_mask else None)
    for line, column in np.ndindex(tokens.shape):
        sample, position = cells[line][column]
        if sample is not None and position < len(samples[sample]) - 1:
            expected[line, column] = np.asarray(samples[sample].routing)[position, 1:]
    assert (used == expected).all()
    assert replay.metrics()["routing/forced_fraction"] == 1


@pytest.mark.parametrize(
    ("lines", "has_mask", "message"),
    [
        ([[(0, 7)], [(2, 5), (None, 2)], [(1, 4), (None, 3)]], False, r"sample 1, position 0, at \[1, 0\]"),
        ([[(0, 7)], [(None, 3), (1, 4)], [(None, 2), (2, 5)]], False, "padding is not masked"),
        ([[(0, 7)], [(1, 4), (2, 3)], [(2, 5), (None, 2)]], True, "batch row 1 has 7 tokens, but sample 1 has only 4"),
        ([[(0, 7), (1, 4), (2, 4)]], True, "packed whole"),
        ([[(0, 7), (1, 4), (2, 4)]], False, "do not hold the 3 samples"),
        ([[(0, 7), (2, 5), (1, 4)]], True, "sample 1, position 0"),
        ([[(0, 7)], [(1, 4), (None, 3)]], True, "do not hold the 3 samples"),
        ([[(0, 4)], [(1, 4)], [(2, 4)], [(2, 4)]], False, "do not hold the 3 samples"),
    ],
)
def test_any_other_input_is_refused(model, replay, lines, has_mask, message):
    samples = uneven_samples(replay.layout)
    tokens, mask, _ = lay_out(samples, lines)
    with pytest.raises(rx.AlignmentError, match=message), replay.force(samples):
        model(input_ids=tokens, attention_mask=mask if has_mask else None)
    assert replay.metrics() == {}


def test_a_call_that_does_not_show_the_places_needs_a_batch(model, replay):
    tokens = random_tokens(0)
    samples = as_samples(tokens, random_ids(0, (2, 9), replay.layout))
    embeddings = model.model.embed_tokens(tokens)
    for call in (
        lambda: model(inputs_embeds=embeddings),
        lambda: model.model.layers[1].mlp(embeddings),
    ):
        with pytest.raises(rx.AlignmentError, match="Force a Batch"), replay.force(samples):
            call()
        with replay.force(rx.stack(samples, layout=replay.layout)):
            call()


@pytest.mark.parametrize("blank", [-1, 0])
def test_a_token_without_a_row_keeps_the_routers_choice(model, replay, blank):
    tokens, ids = random_tokens(0, (3, 9)), random_ids(0, (3, 9), replay.layout)
    ids[0, 2:5] = blank
    late = rx.Sample(tokens[1], rx.RoutedExperts.from_numpy(ids[1, 3:8], start=3))
    samples = [as_samples(tokens, ids)[0], late, rx.Sample(tokens[2], None)]
    used, expected = experts_used(model, replay, samples, tokens, on_missing="fill")
    for line, rows in ((0, slice(0, 2)), (0, slice(5, 8)), (1, slice(3, 8))):
        expected[line, rows] = ids[line, rows, 1:]
    assert (used == expected).all()
    assert replay.metrics()["routing/forced_fraction"] == 10 / 24

    for absent in (samples[2], rx.Sample(tokens[2], np.full_like(ids[2], blank))):
        with (
            pytest.raises(rx.MissingRoutingError, match="sample 2"),
            replay.force([samples[0][:2], samples[0][:2], absent]),
        ):
            pass
    used, own = experts_used(model, replay, samples[2:], tokens[2:], on_missing="fill")
    assert (used == own).all()
    assert replay.metrics() == {"routing/forced_fraction": 0}


def test_a_capture_is_replayed_after_the_weights_have_changed(model, replay):
    tokens, mask, _ = lay_out(uneven_samples(replay.layout), WITH_MASK["both sides"])
    buffer = tokens.clone()
    with torch.inference_mode(), replay.capture() as seen:
        run(model, buffer, attention_mask=mask)
    buffer.zero_()
    for layer in model.model.layers[1:]:
        layer.mlp.gate.weight.data.neg_()
    used, own = experts_used(model, replay, seen, tokens, attention_mask=mask)
    assert (used == on_host(seen.ids[:, :, 1:])).all()
    differs = (np.sort(used) != np.sort(own)).any(axis=-1)[on_host(mask.bool())]
    assert replay.metrics()["routing/router_mismatch"] == pytest.approx(differs.mean())
    assert differs.mean() > 0.9

    changed = tokens.clone()
    changed[1, 3] = 2
    for inputs, message in (
        ((changed, mask), r"token \d+ at position 3, at \[1, 3\], got 2"),
        ((tokens[:2], mask[:2]), "shape"),
        ((tokens, None), "other padding"),
    ):
        with pytest.raises(rx.AlignmentError, match=message), replay.force(seen):
            model(*inputs)


@pytest.mark.parametrize(("passes", "message"), [(0, "nothing was captured"), (2, "holds 2 forward passes")])
def test_a_capture_must_hold_one_pass(model, replay, passes, message):
    with replay.capture() as seen:
        for _ in range(passes):
            run(model, random_tokens(0))
    with pytest.raises(rx.RoutingError, match=message), replay.force(seen):
        pass
