import json

import numpy as np
import pytest

from routed_experts import RoutedExperts, Sample, save
from wire import REPLIES, body, chat, expected, rows, vllm

IDS = rows(9)


def changed_at(*positions):
    ids = IDS.copy()
    ids[list(positions)] = (ids[list(positions)] + 1) % 8
    return ids


def write(name, tokens, ids=IDS, *, with_prompt=True, start=0):
    reply = {"choices": [{"index": 0, "token_ids": tokens[6:], "routed_experts": vllm(ids[start:])}]}
    reply |= {"prompt_token_ids": tokens[:6]} if with_prompt else {"usage": {"prompt_tokens": 6}}
    with open(name, "wb") as file:
        file.write(body(reply))


def other_at(position):
    return [99 if token == position else token for token in range(10)]


def test_equal_tokens_are_compared_throughout(run):
    write("a", list(range(10)))
    write("b", list(range(10)), changed_at(2, 7))
    assert run("diff", "a", "a")[0] == 0
    status, out, err = run("diff", "a", "b", "--json")
    assert (status, err) == (1, "")
    overlap = np.mean([len({*a[0]} & {*b[0]}) / len(a[0]) for a, b in zip(IDS, changed_at(2, 7), strict=True)])
    assert f"overlap {overlap:.4f}" in run("diff", "a", "b")[1]
    assert json.loads(out) == {
        "overlap": pytest.approx(overlap),
        **{"compared": 9, "changed_tokens": 2, "per_layer": [2], "first_changed": 2},
        **{"token_rate": 2 / 9, "router_rate": 2 / 9, "tokens_checked": 10, "tokens_differ_at": None},
    }


@pytest.mark.parametrize(
    ("name", "fork"),
    [
        ("vllm_granite_generate_n2.json", 46),
        ("vllm_granite_completions_n2.json", 46),
        ("sglang_granite_generate_n2.json", 25),
    ],
)
def test_two_choices_are_compared_up_to_their_first_different_token(run, name, fork):
    changed = (np.sort(expected(name, 0)) != np.sort(expected(name, 1))).any(axis=(1, 2))
    assert changed.argmax() == fork
    command = ["diff", REPLIES / name, REPLIES / name, "--choice-b", 1, "--layout", "24,8,32"]
    status, out, _ = run(*command)
    assert (status, f"{fork} tokens compared, 0 changed" in out) == (0, True)
    assert f"the tokens differ at position {fork}, so only the shared prefix is compared" in out
    status, out, err = run(*command, "--json")
    assert (status, json.loads(out)["tokens_differ_at"], "shared prefix" in err) == (0, fork, True)


@pytest.mark.parametrize("flags", [[], ["--max-seq-len", 8]])
@pytest.mark.parametrize("with_prompt", [True, False])
def test_a_change_counts_only_in_the_shared_prefix(run, with_prompt, flags):
    write("a", list(range(10)))
    write("b", other_at(7), changed_at(3, 7, 8), with_prompt=with_prompt, start=2)
    status, out, _ = run("diff", "a", "b", "--json", "--start-b", 2, *flags)
    found = json.loads(out)
    assert (status, found["compared"], found["changed_tokens"], found["tokens_differ_at"]) == (1, 5, 1, 7)


def test_without_a_shared_prefix_there_is_nothing_to_compare(run):
    write("a", list(range(10)))
    write("b", other_at(1), start=2)
    status, _, err = run("diff", "a", "b", "--start-b", 2)
    assert (status, "tokens differ at position 1" in err) == (2, True)


def test_a_saved_sample_is_held_to_its_tokens(run):
    write("a", list(range(10)))
    save("b", [Sample(other_at(4), RoutedExperts.from_numpy(IDS))])
    assert json.loads(run("diff", "a", "b", "--json")[1])["compared"] == 4


def test_unknown_tokens_are_said_to_be_assumed(run):
    np.save("b.npy", IDS)
    assert "assumed to be the same" in run("diff", "in", "b.npy", given=body(chat(6, 4, vllm(IDS))))[1]
    write("a", list(range(10)), with_prompt=False)
    assert "first 6 tokens are assumed" in run("diff", "a", "a")[1]


def save_samples(name, *routings, tokens=range(10)):
    save(name, [Sample(tokens, ids) for ids in routings])


def test_two_files_are_compared_sample_by_sample_and_the_worst_is_named(run):
    changed = [IDS, changed_at(8), None, changed_at(2, 5, 7), IDS]
    save_samples("a", IDS, IDS, None, IDS, IDS)
    save_samples("b", *changed)
    assert run("diff", "a", "a") == (0, "4 samples compared, 0 changed\n36 tokens compared, 0 changed (0.0%)\n", "")
    status, out, err = run("diff", "a", "b")
    assert (status, err, out.splitlines()[0]) == (1, "", "4 samples compared, 2 changed")
    assert [line.split(":")[0] for line in out.splitlines()[-2:]] == ["  sample 3", "  sample 1"]

    found = json.loads(run("diff", "a", "b", "--json")[1])
    pairs = [pair for ids in changed if ids is not None for pair in zip(IDS[:, 0], ids[:, 0], strict=True)]
    assert found["overlap"] == pytest.approx(np.mean([len({*a} & {*b}) / len(a) for a, b in pairs]))
    assert (found["compared"], found["per_layer"], found["router_rate"]) == (36, [4], pytest.approx(4 / 36))
    assert found["worst"][0] == {"sample": 3, **json.loads(run("diff", "a", "b", "--json", "--reply", 3)[1])}


def test_only_the_five_worst_are_listed(run):
    save_samples("a", *[IDS] * 8)
    save_samples("b", *(changed_at(*range(count)) for count in (3, 8, 1, 6, 7, 2, 5, 4)))
    assert [pair["sample"] for pair in json.loads(run("diff", "a", "b", "--json")[1])["worst"]] == [1, 4, 3, 6, 7]


def test_files_that_do_not_pair_up_say_so(run):
    save_samples("a", IDS, IDS, IDS)
    save_samples("b", IDS, IDS)
    status, out, err = run("diff", "a", "b")
    assert (status, out.startswith("2 samples"), "b ends after 2 samples, but a goes on" in err) == (2, True, True)
    save_samples("b", IDS, None, changed_at(1))
    status, out, err = run("diff", "a", "b")
    assert (status, "sample 2:" in out, "b[1]: the sample was saved without routing" in err) == (2, True, True)
    save_samples("b", IDS, IDS, IDS, tokens=other_at(4))
    assert "the tokens differ in 3 samples" in run("diff", "a", "b")[1]
    save_samples("b", IDS, IDS, IDS, tokens=other_at(0))
    assert (run("diff", "a", "b")[:2], "no pair" in run("diff", "a", "b")[2]) == ((2, ""), True)
    save_samples("b", IDS)
    assert "--reply N" in run("diff", "a", "b")[2]


def test_files_of_arrays_are_paired_too(run):
    np.save("a.npy", [IDS, IDS])
    save_samples("b", IDS, changed_at(0))
    status, out, _ = run("diff", "a.npy", "b")
    assert (status, "assumed to be the same in 2 samples" in out, "  sample 1:" in out) == (1, True, True)
