"""The saved server replies, in every shape that a client may hold them."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import routed_experts as rx
from wire import GRANITE, MANIFEST, assert_rows, expected, saved

CASES = [(entry, choice) for entry in MANIFEST for choice in entry["choices"]]
SDK_TYPES = {"/v1/chat/completions": ChatCompletion, "/v1/completions": Completion}


def shapes_of(entry):
    raw = saved(entry["body"])
    yield from (raw, raw.decode(), bytearray(raw), memoryview(raw))
    if entry["body"].endswith(".sse"):
        chunks = [json.loads(line[5:]) for line in raw.splitlines() if line.startswith(b"data: {")]
        yield from (chunks, iter(raw.splitlines(keepends=True)), raw.decode().encode("utf-16"))
        if "chat" in entry["endpoint"]:
            yield [ChatCompletionChunk.construct(**chunk) for chunk in chunks]
    else:
        yield from (json.loads(raw), rx.loads(raw), json.dumps(json.loads(raw), indent=2, sort_keys=True))
        if entry["endpoint"] in SDK_TYPES:
            yield SDK_TYPES[entry["endpoint"]].construct(**json.loads(raw))


@pytest.mark.parametrize(("entry", "choice"), CASES, ids=[f"{e['body']}-{c['index']}" for e, c in CASES])
def test_saved_reply(entry, choice):
    name = entry["body"]
    read = rx.from_stream if name.endswith(".sse") else rx.from_response
    options = {"choice": choice["index"], "start": entry["start"]}
    if name.startswith("sglang"):
        options["layout"] = GRANITE
    if name.startswith("sglang_granite_chat") and "n2" in name:
        options["completion_len"] = choice["completion_len"]
    for response in shapes_of(entry):
        if choice["expected"]:
            assert_rows(read(response, **options), expected(name, choice["index"]), start=entry["start"], padding=1)
        elif choice["index"]:
            with pytest.raises(rx.MissingRoutingError, match=r"return_meta_info.*/generate"):
                read(response, **options)
        else:
            assert read(response, **options) is None


def test_a_server_error_is_quoted():
    with pytest.raises(rx.FormatError, match="must be between 0 and the prompt length"):
        rx.from_response(saved("vllm_granite_generate_start_too_big.json"))


@pytest.mark.parametrize("entry", [e for e in MANIFEST if e["choices"] and e["body"].startswith("vllm_tiny300")])
def test_replies_with_a_dense_layer_pass_the_content_check(entry):
    layout = rx.MoeLayout(entry["layers"], entry["top_k"], entry["num_experts"], entry["dense_layers"])
    report = rx.check(rx.from_response(saved(entry["body"]), start=entry["start"], layout=layout), layout)
    assert (report.problems, report.coverage) == ([], 1)
