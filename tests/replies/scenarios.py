"""Random requests, the replies that servers give to them, and a naive account of the right result."""

import json
from dataclasses import dataclass

import numpy as np

import routed_experts as rx
from wire import WHOLE_FORMS, prime, rows, split

FORMS = [*WHOLE_FORMS, "echoing prime", "whole int16", "split", "split lists"]
FAULTS = ["surplus", "cut", "forgot start", "wrong prompt_len", "lost prompt part"]


@dataclass
class Scenario:
    layout: rx.MoeLayout
    prompt: list
    completions: list
    truths: list
    """For each choice, the row of every forward pass, and some more as if from rejected draft tokens."""
    form: str
    server: str
    start: int
    honours_start: bool
    fault: str | None
    size: int
    """How many rows or tokens the fault is about."""
    choice: int
    options: dict

    @property
    def is_split(self):
        return self.form.startswith("split")

    @property
    def first_sent(self):
        return self.start if self.honours_start else 0


def draw(rng):
    layers = rng.randint(1, 4)
    layout = rx.MoeLayout(layers, rng.randint(1, 4), 100, (0,) if layers > 1 and rng.random() < 0.3 else ())
    prompt = [rng.randrange(1000) for _ in range(rng.randint(2, 20))]
    completions = [[rng.randrange(1000) for _ in range(rng.randint(1, 12))] for _ in range(rng.choice([1, 1, 2, 3]))]
    truths = [rows(len(prompt) + len(ids) + 5, layout, rng.getrandbits(32)) for ids in completions]
    for truth in truths:
        truth[: len(prompt)] = truths[0][: len(prompt)]
    form = rng.choice(FORMS)
    return Scenario(
        layout=layout,
        prompt=prompt,
        completions=completions,
        truths=truths,
        form=form,
        server="vllm" if form.startswith("split") else rng.choice(["vllm", "generate", "nemo", "dynamo", "sglext"]),
        start=rng.choice([0, rng.randrange(len(prompt))]),
        honours_start=rng.random() < 0.7,
        fault=rng.choice(FAULTS) if rng.random() < 0.5 else None,
        size=rng.randint(1, 4),
        choice=rng.randrange(len(completions)),
        options={
            "max_seq_len": rng.choice([None, None, rng.randint(0, 35)]),
            "pad": rng.choice(["zeros", "repeat", "missing", "balanced", None]),
            "on_missing": rng.choice(["raise", "fill"]),
            "allow_surplus": rng.random() < 0.4,
            "dtype": rng.choice(["int16", "int16", "uint8"]),
            "threads": rng.choice([None, 1, 2]),
        },
    )


def lengths_asked(case):
    """What the caller passes about positions."""
    asked = {"start": None if case.fault == "forgot start" else case.start}
    if case.fault == "wrong prompt_len":
        asked["prompt_len"] = len(case.prompt) - case.size if len(case.prompt) > case.size + 1 else 50
    return asked


def payloads(case, index):
    """The routing fields of one choice."""
    count = len(case.prompt)
    end = count + len(case.completions[index]) - 1 + {"surplus": case.size, "cut": -case.size}.get(case.fault, 0)
    truth = case.truths[index][: max(end, 0)]
    if case.is_split:
        write = split if case.form == "split" else np.ndarray.tolist
        parts = {"routed_experts": write(truth[count:]), "prompt_routed_experts": write(truth[case.first_sent : count])}
        return {**parts, "prompt_routed_experts": None} if case.fault == "lost prompt part" else parts
    write = {**WHOLE_FORMS, "whole int16": split, "echoing prime": lambda ids: prime(ids, start=case.start)}[case.form]
    return {"routed_experts": write(truth[case.first_sent :])}


def whole_reply(case):
    indices = range(len(case.completions))
    if case.server == "generate":
        choices = [_generated(case, index, None) for index in indices]
        return choices if len(choices) > 1 else choices[0]
    reply = {"id": "a", "choices": []}
    for index in indices:
        reply["choices"].append(_last_chunk(case, index, case.completions[index], reply))
    return reply | _sglext(case, 0)


def chunks(case, rng):
    """The choices' chunks, interleaved, and the index of the first choice to stream."""
    order = [index for index, ids in enumerate(case.completions) for _ in ids]
    rng.shuffle(order)
    sent, stream = [0] * len(case.completions), []
    for index in order:
        sent[index] += 1
        ids = case.completions[index]
        is_last, token = sent[index] == len(ids), ids[sent[index] - 1]
        if case.server == "generate":
            stream.append({**_generated(case, index, None if is_last else sent[index]), "index": index})
            continue
        chunk, choice = {"id": "a"}, {"index": index, "finish_reason": None}
        if is_last:
            choice = _last_chunk(case, index, [token], chunk)
        elif case.server == "vllm":
            choice["token_ids"] = [token]
        stream.append({**chunk, "choices": [choice]})
    if case.server == "sglext":
        stream.append({"id": "a", "choices": [], **_sglext(case, order[0])})
    return stream, order[0]


def _generated(case, index, count):
    ids = case.completions[index][:count]
    meta_info = {
        "id": index + 1,
        "prompt_tokens": len(case.prompt),
        "completion_tokens": len(ids),
        "finish_reason": None,
    }
    if count is None:
        meta_info |= {"finish_reason": {"type": "stop"}, **payloads(case, index)}
    return {"text": "", "output_ids": ids, "meta_info": meta_info}


def _last_chunk(case, index, new_ids, reply):
    """A finished choice. What its server puts outside of the choice goes into `reply`."""
    choice, ids, sent = {"index": index, "finish_reason": "stop"}, case.completions[index], payloads(case, index)
    if case.server == "vllm":
        reply |= {"prompt_token_ids": case.prompt, "prompt_routed_experts": sent.pop("prompt_routed_experts", None)}
        choice |= {"token_ids": new_ids, **sent}
    elif case.server == "nemo":
        choice["message"] = {"prompt_token_ids": case.prompt, "generation_token_ids": ids, **sent}
    elif case.server == "dynamo":
        reply["nvext"] = {"engine_data": {"prompt_token_ids": case.prompt, "completion_token_ids": ids}, **sent}
    return choice


def _sglext(case, owner):
    ids = {"input_ids": case.prompt, "output_ids": case.completions}
    return {"sglext": {**ids, **payloads(case, owner)}} if case.server == "sglext" else {}


def as_events(stream):
    return b"".join(b"data: %s\n\n" % json.dumps(chunk).encode() for chunk in stream) + b"data: [DONE]\n\n"
