"""`force(samples)` and `force(capture)` find each token's row from the model's own call."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from families import DEVICE
from torch.nn.functional import pad
from training import (
    as_samples,
    assert_identical,
    foreign_samples,
    on_device,
    on_host,
    random_ids,
    random_tokens,
    run,
    uneven_samples,
)
from weight_rules import experts_used

import routed_experts as rx
from routed_experts.torch import RouterReplay, model_inputs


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
    inputs = {"attention_mask": mask if has_mask else None}
    assert_own_rows(samples, cells, *experts_used(model, replay, samples, tokens, **inputs))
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


def with_positions(samples, lines, pad_id=1):
    """Each line is a list of (sample, first position, count). The sample is None for padding."""
    cells = [[(sample, first + i) for sample, first, count in line for i in range(count)] for line in lines]
    tokens = [[pad_id if sample is None else samples[sample].token_ids[at] for sample, at in line] for line in cells]
    return on_device(tokens), on_device([[at for _, at in line] for line in cells]), cells


def assert_own_rows(samples, cells, used, own):
    for line, column in np.ndindex(used.shape[:2]):
        sample, position = cells[line][column]
        if sample is not None and position < len(samples[sample]) - 1:
            own[line, column] = np.asarray(samples[sample].routing)[position, 1:]
    assert (used == own).all()


PAD = (None, 0, 1)
BY_POSITIONS = {
    "whole": [[(0, 0, 7), (1, 0, 4), (2, 0, 5)]],
    "without last tokens": [[(0, 0, 6), (1, 0, 3), (2, 0, 4), (None, 0, 3)]],
    "aligned, positions going on": [[(0, 0, 7), (None, 7, 1), (1, 0, 4), (2, 0, 5), (None, 5, 3)]],
    "aligned, positions at 0": [[(0, 0, 7), PAD, (1, 0, 4), (2, 0, 5), PAD, PAD, PAD]],
    "aligned, without last tokens": [[(0, 0, 6), (None, 6, 2), (1, 0, 3), (None, 3, 1), (2, 0, 4)]],
    "two batch rows": [[(0, 0, 6), (None, 0, 2)], [(1, 0, 3), (2, 0, 4), PAD]],
    "cut off after one token": [[(0, 0, 7), (1, 0, 4), (2, 0, 1)]],
    "padded on the left": [[PAD, (0, 0, 7)], [(None, 0, 4), (1, 0, 4)], [PAD, PAD, PAD, (2, 0, 5)]],
}


@pytest.mark.parametrize("name", BY_POSITIONS)
@pytest.mark.parametrize("pad_id", [0, 1, 2])
def test_packed_samples_begin_where_the_positions_restart(model, replay, name, pad_id):
    """Every sample begins with token 2 and ends with token 1, as with a tokenizer that pads with one of those."""
    samples = [rx.Sample([2, *each.token_ids[1:-1], 1], each.routing) for each in uneven_samples(replay.layout)]
    tokens, positions, cells = with_positions(samples, BY_POSITIONS[name], pad_id)
    assert_own_rows(samples, cells, *experts_used(model, replay, samples, tokens, position_ids=positions))
    assert replay.metrics()["routing/forced_fraction"] == 1


@pytest.mark.parametrize("name", BY_POSITIONS)
def test_positions_never_excuse_another_token(model, replay, name):
    samples = uneven_samples(replay.layout)
    tokens, positions, cells = with_positions(samples, BY_POSITIONS[name])
    for line, column in np.ndindex(tokens.shape):
        if cells[line][column][0] is not None:
            changed = tokens.clone()
            changed[line, column] = 2
            with pytest.raises(rx.AlignmentError), replay.force(samples):
                model(changed, position_ids=positions)


def test_answers_that_share_one_prompt_under_a_4d_mask(model, replay):
    tokens, ids = random_tokens(0, (3, 9)), random_ids(0, (3, 9), replay.layout)
    tokens[:, :4] = tokens[0, :4]  # each sample keeps rows of its own for the prompt, and the first one's must win
    samples = as_samples(tokens, ids)
    tree, positions, cells = with_positions(samples, [[(0, 0, 9), (1, 4, 5), (2, 4, 4), PAD]])
    branch = on_device([-1 if sample is None else 0 if at < 4 else sample + 1 for sample, at in cells[0]])
    sees = ((branch[:, None] == branch) | (branch == 0)).tril()
    inputs = {"position_ids": positions, "attention_mask": sees[None, None]}
    assert_own_rows(samples, cells, *experts_used(model, replay, samples, tree, **inputs))

    other_prompt = rx.Sample([1, *samples[1].token_ids[1:]], samples[1].routing)
    for given, mask in (([samples[0], other_prompt, samples[2]], sees[None, None]), (samples, None)):
        with pytest.raises(rx.AlignmentError, match="of sample 1, position 0"), replay.force(given):
            model(tree, position_ids=positions, attention_mask=mask)


@pytest.mark.parametrize("padding", [None, 0, 2])
def test_a_chunk_on_a_kv_cache_gets_its_own_rows(model, replay, padding):
    """The chunk repeats the sample's first tokens, so that no check of tokens could tell."""
    line = random_tokens(0, (10,))
    (sample,) = as_samples([torch.cat([line, line[:5]])], random_ids(0, (1, 15), replay.layout))
    tokens, mask, cells = lay_out([sample], [[(None, padding or 0), (0, 14)]])
    end = tokens.shape[1] - 4
    first, second = ({} if padding is None else {"attention_mask": mask[:, :width]} for width in (end, None))
    with torch.no_grad(), replay.force([sample]):
        cache = model(tokens[:, :end], use_cache=True, **first)[1]
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    used, own = experts_used(model, replay, [sample], tokens[:, end:], **{name: cache}, **second)
    assert_own_rows([sample], [cells[0][end:]], used, own)
    with pytest.raises(rx.AlignmentError, match="position 14"), replay.force([sample]):
        model(tokens[:, -4:-3], **{name: cache}, attention_mask=None if padding is None else pad(mask, (0, 1), value=1))


def test_a_mask_that_is_wider_than_the_cache_explains_is_refused(model, replay):
    tokens, samples = foreign_samples(0, replay.layout)
    with pytest.raises(rx.AlignmentError, match="9 more columns"), replay.force(samples):
        model(tokens, attention_mask=pad(torch.ones_like(tokens), (0, 9)))


def test_text_that_no_sample_covers_is_refused(model, replay):
    samples = uneven_samples(replay.layout)
    tokens, positions, _ = with_positions(samples, BY_POSITIONS["whole"])
    options = {"layout": replay.layout, "pad_to": 16}
    batches = rx.pack(samples[:2], **options), rx.shard(samples[:2], sharding=rx.Sharding(), **options)
    for routing, covered in ((samples[:2], 11), (samples[:1], 7), (samples[0], 7), *((each, 11) for each in batches)):
        for inputs in ({}, {"position_ids": positions}):
            with pytest.raises(rx.AlignmentError, match=f"{16 - covered} tokens belong to no"), replay.force(routing):
                model(tokens, **inputs)
        with replay.force(routing):
            model(tokens, attention_mask=on_device([np.arange(16) < covered]))


def test_one_sample_is_a_list_of_one(model, replay):
    tokens, (sample,) = foreign_samples(0, replay.layout, (1, 9))
    for given in (tokens[:, :-1], pad(tokens, (0, 3))):
        assert (experts_used(model, replay, sample, given)[0] == experts_used(model, replay, [sample], given)[0]).all()
    with replay.force(sample):
        assert_identical(model(inputs_embeds=model.model.embed_tokens(tokens))[0], model(tokens)[0])


@pytest.mark.parametrize(
    "lay", [rx.pack, partial(rx.pack, align=4, pad_to=27), rx.stack, partial(rx.stack, side="left")]
)
def test_model_inputs_give_each_sample_the_result_that_it_has_alone(model, replay, lay):
    model.config.use_cache = True  # transformers' default, under which packed samples attend to each other
    samples = uneven_samples(replay.layout)
    batch = lay(samples, layout=replay.layout)
    inputs = model_inputs(batch, pad_token_id=2, device=DEVICE)
    assert (on_host(inputs["input_ids"]) == np.where(batch.token_ids < 0, 2, batch.token_ids)).all()
    for routing in (batch, samples):
        with torch.no_grad(), replay.force(routing):
            logits = model.eval()(**inputs).logits
        for index, sample in enumerate(samples):
            with torch.no_grad(), replay.force(sample):
                alone = model(on_device([sample.token_ids])).logits[0]
            torch.testing.assert_close(logits[on_device(np.atleast_2d(batch.sample)) == index], alone)


def test_model_inputs_refuse_what_has_no_tokens(replay):
    samples = uneven_samples(replay.layout)
    with pytest.raises(TypeError, match="got list"):
        model_inputs(samples)
    with pytest.raises(rx.RoutingError, match="no token ids"):
        model_inputs(rx.pack([samples[0].routing], [7], layout=replay.layout))
    with pytest.raises(rx.RoutingError, match="pad_token_id must be a token id, got None"):
        model_inputs(rx.pack(samples, layout=replay.layout), pad_token_id=None)


def test_missing_rows_are_refused_in_every_form(replay):
    tokens, ids = random_tokens(0, (9,)), random_ids(0, (8,), replay.layout)
    late = rx.Sample(tokens, rx.RoutedExperts.from_numpy(ids[3:], start=3))
    holed = rx.Sample(tokens, np.where(np.arange(8)[:, None, None] < 2, ids, -1))
    options = {"layout": replay.layout, "on_missing": "fill"}
    for sample, error in ((holed, rx.MissingRoutingError), (late, rx.AlignmentError)):
        for routing in ([sample], sample, sample.routing):
            with pytest.raises(error), replay.force(routing):
                pass
        for batch in (rx.stack([sample], **options), rx.shard([sample], sharding=rx.Sharding(), **options)):
            with pytest.raises(rx.MissingRoutingError, match="on_missing='fill'"), replay.force(batch):
                pass


def test_rows_that_are_all_zeros_name_the_server_and_do_not_advise_filling(replay):
    sample = rx.Sample([5, 6, 7, 8], np.zeros((3, 4, 2), int))
    for routing in ([sample], sample, rx.stack([sample], layout=replay.layout, on_missing="fill")):
        with pytest.raises(rx.MissingRoutingError, match="captured no routing") as raised, replay.force(routing):
            pass
        assert "fill" not in str(raised.value)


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


def test_a_capture_is_replayed_exactly_after_the_weights_have_changed(model):
    replay = RouterReplay(model)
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
