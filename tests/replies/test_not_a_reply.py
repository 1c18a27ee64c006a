"""None means a recognised reply without routing, and nothing else."""

import asyncio
import io
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import routed_experts as rx
from wire import SMALL, assert_rows, b64, body, chat, rows, saved, sglang, vllm, with_filler

R = rows(12)
REPLY = chat(3, 3, vllm(R[:5]))
OUTPUT = SimpleNamespace(
    prompt_token_ids=[1, 2, 3], outputs=[SimpleNamespace(index=0, token_ids=[4, 5, 6], routed_experts=R[:5])]
)


class Unrelated:
    pass


@pytest.mark.parametrize(
    "thing",
    [
        io.BytesIO(body(REPLY)),
        io.StringIO("{}"),
        TimeoutError(),
        asyncio.CancelledError(),
        type("ApiError", (Exception,), {"message": None, "usage": None})(),
        Unrelated(),
        SimpleNamespace(),
        Path("reply.json"),
        (piece for piece in [b"{}"]),
        len,
        rx.RoutedExperts.from_numpy(R),
    ],
    ids=lambda thing: type(thing).__name__,
)
def test_an_object_that_is_no_reply_is_named(thing):
    name = type(thing).__name__
    for response in (thing, [thing], {"choices": [thing]}):
        with pytest.raises(rx.FormatError, match=name) as caught:
            rx.from_response(response)
        assert caught.value.got == name


def test_an_open_file_is_sent_to_read(tmp_path):
    (path := tmp_path / "reply.json").write_bytes(body(REPLY))
    with path.open("rb") as file:
        with pytest.raises(rx.FormatError, match=r"BufferedReader.*read"):
            rx.from_response(file)
        assert_rows(rx.read(file).routing(), with_filler(R[:5]), padding=1)


@pytest.mark.parametrize("thing", [{}, [{}], [{"role": "user", "content": "Hi"}], [[REPLY]], [1], {"results": [REPLY]}])
def test_json_that_is_no_reply(thing):
    for response in (thing, body(thing)):
        with pytest.raises(rx.FormatError, match="expected a reply"):
            rx.from_response(response)


def chunks_of(name):
    return [rx.loads(line[5:]) for line in saved(name).splitlines() if line.startswith(b"data: {")]


@pytest.mark.parametrize(
    "items",
    [
        [REPLY],
        [REPLY, REPLY],
        [OUTPUT, OUTPUT],
        [{"custom_id": "a", "response": {"status_code": 200, "body": REPLY}, "error": None}],
        chunks_of("vllm_granite_generate_stream.sse"),
        chunks_of("sglang_granite_generate_stream.sse"),
        chunks_of("sglang_granite_chat_stream.sse"),
    ],
)
def test_a_list_of_replies_or_chunks_says_what_to_pass(items):
    with pytest.raises(rx.FormatError, match=r"one at a time.*from_stream"):
        rx.from_response(items)


def test_an_http_response_is_told_from_its_body():
    class RawResponse:  # as the openai SDK's, whose fields are all properties
        status_code = property(lambda self: 200)
        text = property(lambda self: pytest.fail("a property that is not needed was run"))

    for response in (httpx.Response(200, json=REPLY), RawResponse(), SimpleNamespace(status=200, headers={})):
        with pytest.raises(rx.FormatError, match="Pass the HTTP response's body"):
            rx.from_response(response)


def test_fields_that_are_properties():
    @dataclass(slots=True)
    class Output:
        index: int
        token_ids: list
        extra: dict

        @property
        def routed_experts(self):
            return self.extra.get("routed_experts")

    class Result:
        def __init__(self, **extra):
            self._outputs = [Output(0, [4, 5, 6], extra)]

        outputs = property(lambda self: self._outputs)
        prompt_token_ids = property(lambda self: [1, 2, 3])
        error = property(lambda self: None)

        def __iter__(self):  # TensorRT-LLM's result is also its own stream
            pytest.fail("a finished result was iterated")

    assert_rows(rx.from_response(Result(routed_experts=R[:5])), with_filler(R[:5]), padding=1)
    assert rx.read(Result(routed_experts=R[:5])).sample().token_ids.tolist() == [1, 2, 3, 4, 5, 6]
    assert rx.from_response(Result()) is None


def test_fireworks_is_refused_by_name():
    def reply(matrix):
        entries = [{"token": "a", "routing_matrix": None}, {"token": "b", "routing_matrix": matrix}]
        return {"choices": [{"index": 0, "logprobs": {"content": entries}}]}

    sent = reply(b64(bytes([1, 2])))
    stream = b"data: %s\n\ndata: %s\n\ndata: [DONE]\n\n" % (body(sent), body(reply(None)))
    for call in (
        lambda: rx.from_response(sent),
        lambda: rx.from_response(body(sent)),
        lambda: rx.from_stream(stream),
        lambda: rx.read(body(sent)).routing(),
        lambda: rx.read(stream).form(),
    ):
        with pytest.raises(rx.FormatError, match=r"routing_matrix is Fireworks'"):
            call()
    assert rx.from_response(body(reply(None))) is None


@pytest.mark.parametrize("options", [{}, {"layout": SMALL}, {"layout": SMALL, "prompt_len": 9, "start": 2}])
def test_an_aborted_request_has_no_routing(options):
    meta_info = {"finish_reason": {"type": "abort"}, "completion_tokens": 0, "routed_experts": ""}
    reply = {"text": "", "output_ids": [], "meta_info": meta_info}
    for response in (reply, body(reply), [reply]):
        assert rx.from_response(response, **options) is None
        with pytest.raises(rx.MissingRoutingError, match="aborted"):
            rx.from_response(response, required=True, **options)
    read = rx.read(body(reply))
    assert (read.form(), read.sample(prompt_token_ids=[1, 2])) == (None, rx.Sample([1, 2], None))


def test_empty_routing_of_a_request_that_ran_is_not_an_abort():
    reply = {"meta_info": {"prompt_tokens": 3, "completion_tokens": 0, "routed_experts": sglang(R[:0])}}
    with pytest.raises(rx.AlignmentError):
        rx.from_response(reply, layout=SMALL)
