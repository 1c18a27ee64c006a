"""What the replay tests share: inputs, foreign routing, and a training step's results."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from families import DEVICE, VOCAB, in_dtype
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import routed_experts as rx
from routed_experts.torch import RouterReplay

# Most tests force random rows, since those show best whether a row reached its token. The guard would reject them.
unguarded = partial(RouterReplay, guard=False)


def on_device(values):
    return torch.tensor(np.array(values), dtype=torch.long, device=DEVICE)


def on_host(tensor):
    return tensor.cpu().numpy()


def random_tokens(seed, shape=(2, 9)):
    return on_device(np.random.default_rng(seed).integers(3, VOCAB, shape))


def random_ids(seed, shape, layout, among=None):
    """`[*shape, layers, top_k]`, with distinct experts from `among` in each router's cell and zeros elsewhere."""
    among = np.arange(layout.num_experts) if among is None else np.array(among)
    draws = np.random.default_rng(seed).random((*shape, layout.layers, len(among)))
    ids = among[draws.argsort(axis=-1)[..., : layout.top_k]]
    ids[..., [*layout.dense_layers, *layout.hash_layers], :] = 0
    return ids


def as_samples(tokens, ids):
    """As a server sends them: without a row for the last token."""
    return [rx.Sample(sequence, rows[:-1]) for sequence, rows in zip(tokens, ids, strict=True)]


def own_rows(model, tokens):
    """What a server with exactly this model would send, and a row for each last token too."""
    with torch.no_grad(), RouterReplay(model).capture() as seen:
        run(model, tokens)
    return on_host(seen.ids)


def rejected_fractions(model):
    """What the guard rejects of the fp32 model's rows once the model is in bf16, and what of random rows."""
    tokens, replay, fractions = random_tokens(0, (16, 48)), RouterReplay(model), []
    right = own_rows(model, tokens)
    in_dtype(model, torch.bfloat16)
    for ids in (right, random_ids(0, tokens.shape, replay.layout)):
        with torch.no_grad(), replay.force(as_samples(tokens, ids)):
            run(model, tokens)
        fractions.append(replay.metrics()["routing/rejected_fraction"])
    return fractions


def uneven_samples(layout, lengths=(7, 4, 5)):
    tokens = [random_tokens(length, (length,)) for length in lengths]
    return as_samples(tokens, [random_ids(length, (length,), layout) for length in lengths])


def foreign_batch(seed, layout, shape=(2, 9)):
    tokens, samples = foreign_samples(seed, layout, shape)
    return tokens, rx.stack(samples, layout=layout)


def foreign_samples(seed, layout, shape=(2, 9)):
    tokens = random_tokens(seed, shape)
    return tokens, as_samples(tokens, random_ids(seed, shape, layout))


def run(model, tokens, **inputs):
    """The logits, or the last hidden states of a model without a head."""
    torch.manual_seed(0)
    return model(input_ids=tokens, **inputs)[0]


def loss_of(output):
    weights = torch.linspace(-1, 2, output.numel(), device=output.device).view_as(output).sin()
    return (output.float() * weights).sum()


def take_gradients(model):
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    model.zero_grad(set_to_none=True)
    return gradients


def step(model, tokens, **inputs):
    output = run(model, tokens, **inputs)
    loss_of(output).backward()
    return {"output": output.detach(), **take_gradients(model)}


def two_micro_batches(model, replay, together=False):
    """Both forward passes, and then one without replay, come before either backward."""
    losses = []
    for seed in (1, 2):
        tokens, samples = foreign_samples(seed, replay.layout)
        with replay.force(samples):
            losses.append(loss_of(run(model, tokens)))
    losses.append(loss_of(run(model, random_tokens(3))))
    for loss in [sum(losses)] if together else losses:
        loss.backward()
    return take_gradients(model)


def wrap_layers(model, reentrant):
    """torch's own checkpointing, as FSDP recipes apply it."""
    layers = model.base_model.layers
    for number, layer in enumerate(layers):
        layers[number] = checkpoint_wrapper(
            layer, CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
        )


def checkpoint_layers(model, **options):
    """transformers' own checkpointing, which a release of version 5 renamed."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(options)


SAVE_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.topk.default])
CHECKPOINTING = {
    "reentrant": partial(checkpoint_layers, use_reentrant=True),
    "not reentrant": partial(checkpoint_layers, use_reentrant=False),
    "selective": partial(checkpoint_layers, use_reentrant=False, context_fn=SAVE_PRODUCTS),
    "reentrant wrapper": partial(wrap_layers, reentrant=True),
    "wrapper": partial(wrap_layers, reentrant=False),
}


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assert_close(got, expected):
    """For sums in another order. Routing that is wrong anywhere moves gradients by whole percents."""
    assert len(got) == len(expected)
    for (name, ours), theirs in zip(got.items(), expected.values(), strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-4, name


def one_by_one(model):
    """The gradients of `two_micro_batches`, with no checkpoint and no compiler."""
    replay = unguarded(model)
    gradients = two_micro_batches(model, replay)
    replay.remove()
    return gradients


def on_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()
