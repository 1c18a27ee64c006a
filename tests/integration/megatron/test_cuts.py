"""Every rank of a later pipeline stage gets its own tokens' routing, and refuses other tokens."""

from collections import Counter

import judge
import numpy as np
import pytest
import torch
import trainers
from megatron.core import parallel_state
from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region
from models import LAYOUT, gpt_chunks, needs_hybrid_model, unguarded
from ranks import as_rank

import routed_experts as rx

WORLDS = [
    (1, 1),
    (2, 1),
    (1, 2),
    (1, 3),
    (2, 2),
    *(pytest.param(*sizes, marks=pytest.mark.thorough) for sizes in [(4, 2), (2, 4)]),
]
SAMPLES, TABLE = trainers.make_samples([21, 9, 30], LAYOUT)


def run_later_stage(model, given, cut_tokens):
    """Stands in for the stage before, whose output has the tokens in channel 0."""
    tokens = cut_tokens.T.contiguous()
    tokens = scatter_to_sequence_parallel_region(tokens) if model.config.sequence_parallel else tokens
    hidden = torch.randn(*tokens.shape, model.config.hidden_size)
    hidden[..., 0] = tokens / trainers.VOCABULARY
    model.set_input_tensor(hidden)
    with torch.no_grad():
        model.eval()(**given)


def run(model, trainer, samples):
    run_later_stage(model, trainer(samples, False), trainer(samples, True)["input_ids"])


def last_stage(rank, tp, cp):
    return as_rank(tp * cp + rank, tp, cp, pp=2)


@pytest.mark.parametrize(("tp", "cp"), WORLDS)
def test_the_ranks_together_force_each_token_once(tp, cp):
    counts, expected = Counter(), 0
    for rank in range(tp * cp):
        with last_stage(rank, tp, cp):
            (model,) = gpt_chunks()
            replay = unguarded(model)
            _, table = trainers.make_samples([511], LAYOUT)
            seen = judge.watch([model], table)
            for seed in range(4):
                lengths = np.random.default_rng(seed).integers(1, 32, 1 + seed).tolist()
                samples = [
                    rx.Sample(s.token_ids, table[s.token_ids]) for s in trainers.make_samples(lengths, LAYOUT)[0]
                ]
                for trainer in trainers.ALL:
                    with replay.force(samples, on_missing="fill"):
                        run(model, trainer, samples)
                    expected += (rank == 0) * judge.forced_routings(table, samples, LAYOUT) // 5 * 3
            counts += seen
    assert (counts["forward wrong"], counts["forward forced"]) == (0, expected)


def test_without_sequence_parallelism_each_tp_rank_routes_every_token():
    with last_stage(1, tp=2, cp=1):
        (model,) = gpt_chunks(sequence_parallel=False)
        counts = judge.watch([model], TABLE)
        with unguarded(model).force(SAMPLES, on_missing="fill"):
            run(model, trainers.verl, SAMPLES)
    assert (counts["forward wrong"], counts["forward forced"] * 5) == (
        0,
        judge.forced_routings(TABLE, SAMPLES, LAYOUT) * 3,
    )


def with_token_changed(sample, position):
    return rx.Sample(np.where(np.arange(len(sample)) == position, 500, sample.token_ids), sample.routing)


@pytest.mark.parametrize("trainer", trainers.ALL[:-1])
@pytest.mark.parametrize("is_cut", [True, False])
@pytest.mark.parametrize(
    "samples",
    [
        pytest.param([SAMPLES[0], with_token_changed(SAMPLES[1], 5), SAMPLES[2]], id="one other token"),
        pytest.param([SAMPLES[1], SAMPLES[0], SAMPLES[2]], id="another order"),
        pytest.param(SAMPLES[:2], id="one too few"),
        pytest.param([*SAMPLES, SAMPLES[0]], id="one too many"),
    ],
)
def test_other_samples_are_refused_by_some_cp_rank(trainer, is_cut, samples):
    refusals = 0
    for rank in range(2):
        with last_stage(rank, tp=1, cp=2):
            (model,) = gpt_chunks()
            try:
                with unguarded(model).force(samples, on_missing="fill"):
                    run_later_stage(model, trainer(SAMPLES, is_cut), trainer(SAMPLES, True)["input_ids"])
            except rx.AlignmentError:
                refusals += 1
    assert refusals > 0


@pytest.mark.parametrize("trainer", trainers.ALL[:-1])
def test_the_error_names_the_token(trainer):
    with last_stage(0, tp=1, cp=2):
        (model,) = gpt_chunks()
        with (
            pytest.raises(rx.AlignmentError, match="token 500 of sample 0, position 2") as caught,
            unguarded(model).force([with_token_changed(SAMPLES[0], 2), *SAMPLES[1:]], on_missing="fill"),
        ):
            run(model, trainer, SAMPLES)
    assert (caught.value.expected, caught.value.got, caught.value.position) == (500, 3, 2)


def test_a_contiguous_cut_is_told_from_a_zigzag_that_also_fits():
    """Rank 0 holds tokens 1 and 2. In a zigzag it would hold token 1 and padding."""
    samples, table = trainers.make_samples([3], LAYOUT)
    with last_stage(0, tp=1, cp=2):
        (model,) = gpt_chunks()
        counts, given = judge.watch([model], table), trainers.arguments(torch.tensor([[1, 2]]), [3], [4])
        with unguarded(model).force(samples, on_missing="fill"):
            run_later_stage(model, given, given["input_ids"])
    assert (counts["forward wrong"], counts["forward forced"]) == (0, 6)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("lengths", [[21, 9, 30], [24, 12, 32]])
def test_one_zigzag_over_a_whole_packed_row_is_refused_by_name(rank, lengths):
    with last_stage(rank, tp=1, cp=2):
        (model,) = gpt_chunks()
        whole = torch.cat([trainers.padded(*pair) for pair in zip(SAMPLES, lengths, strict=True)], dim=1)
        given = trainers.arguments(trainers.zigzag(whole), lengths)
        with (
            pytest.raises(rx.AlignmentError, match="use_per_sequence_balancing"),
            unguarded(model).force(SAMPLES, on_missing="fill"),
        ):
            run_later_stage(model, given, given["input_ids"])


@pytest.mark.parametrize("trainer", [trainers.padded_lines, trainers.skyrl])
def test_a_sample_that_is_shorter_than_its_batch_row_is_refused(trainer):
    """The first gives the routers padded rows. The second packs them, and shows a later stage the padded ones."""
    with last_stage(0, tp=1, cp=1):
        (model,) = gpt_chunks()
        cut = trainer(SAMPLES, True)
        with (
            pytest.raises(rx.AlignmentError, match="tokens belong to no sample"),
            unguarded(model).force([*SAMPLES[:2], SAMPLES[2][:15]], on_missing="fill"),
        ):
            run_later_stage(
                model, cut if trainer is trainers.padded_lines else trainer(SAMPLES, False), cut["input_ids"]
            )


def test_dynamic_cp_names_its_group_in_the_call():
    with last_stage(3, tp=1, cp=4):
        (model,) = gpt_chunks()
        pair = torch.distributed.new_group([6, 7])
        lines = [trainers.padded(sample, 32) for sample in SAMPLES]
        given = trainers.arguments(torch.cat([line[:, 8:24] for line in lines], dim=1), [32] * 3)
        given["packed_seq_params"].cp_group, given["packed_seq_params"].local_cp_size = pair, 2
        counts = judge.watch([model], TABLE)
        with unguarded(model).force(SAMPLES, on_missing="fill"):
            run_later_stage(model, given, given["input_ids"])
        assert parallel_state.get_context_parallel_world_size() == 4
    assert counts["forward wrong"] == 0 < counts["forward forced"]


@needs_hybrid_model
def test_a_packed_line_that_megatron_folds_for_its_routers():
    with last_stage(0, tp=1, cp=1):
        (model,) = gpt_chunks()
        given = trainers.arguments(torch.cat([trainers.padded(sample, 32) for sample in SAMPLES], dim=1), [32] * 3)
        given["packed_seq_params"].tokens_per_sample = 32
        counts = judge.watch([model], TABLE)
        with unguarded(model).force(SAMPLES, on_missing="fill"):
            run_later_stage(model, given, given["input_ids"])
    assert (counts["forward wrong"], counts["forward forced"] * 5) == (
        0,
        judge.forced_routings(TABLE, SAMPLES, LAYOUT) * 3,
    )
