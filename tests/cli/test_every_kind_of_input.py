"""Every kind of input, under a name that says nothing."""

import gzip
import io
import json
import pickle
import random
import subprocess
import sys
import time
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from routed_experts import RoutedExperts, Sample, save
from routed_experts._cli.inputs import streams
from routed_experts._cli.inputs.replies import items_in_text
from wire import REPLIES, body, expected, rows, saved

NAMES = ["vllm_granite_chat.json", "vllm_granite_generate.json"]
REPLY_A, REPLY_B = REPLY_PAIR = [json.loads(saved(name)) for name in NAMES]
IDS = [expected(name).astype(np.int16) for name in NAMES]
ROUTING = [RoutedExperts.from_numpy(ids, padding=1) for ids in IDS]
STREAMS = ["sglang_granite_chat_stream.sse", "sglang_granite_generate_stream.sse", "vllm_granite_generate_stream.sse"]
LAYOUT = ["--layout", "24,8,32"]


def lines(values, **options):
    return "".join(json.dumps(value, **options) + "\n" for value in values).encode()


def npy(*arrays):
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


def parquet(*routings):
    save("saved", (Sample(range(31 if each is None else each.start + len(each)), each) for each in routings))
    return Path("saved").read_bytes()


def batch_line(reply, error=None):
    return {"custom_id": "a", "response": {"status_code": 400 if error else 200, "body": reply}, "error": error}


def chunks_of(name):
    return [line.removeprefix(b"data: ") for line in saved(name).splitlines() if line.startswith(b"data: {")]


def assert_holds(run, wanted, *flags):
    """That the file "in" holds just these arrays."""
    for index, ids in enumerate(wanted):
        assert run("decode", "in", "--reply", index, "-o", "out.npy", *flags)[::2] == (0, "")
        np.testing.assert_array_equal(np.load("out.npy"), ids)
    status, out, _ = run("inspect", "in", "--json", *flags)
    assert (status, [entry["padding"] for entry in json.loads(out)]) == (0, [1] * len(wanted))


KINDS = {
    "lines": lambda: lines(REPLY_PAIR),
    "lines with commas": lambda: lines(REPLY_PAIR).replace(b"\n", b",\n"),
    "joined files": lambda: b"\xef\xbb\xbf".join([b"", *map(saved, NAMES)]),
    "one document after another": lambda: lines(REPLY_PAIR, indent=2),
    "array": lambda: body(REPLY_PAIR),
    "pretty array": lambda: lines([REPLY_PAIR], indent=4),
    "UTF-16 array": lambda: json.dumps(REPLY_PAIR, indent=0).encode("utf-16"),
    "run-batch": lambda: lines(map(batch_line, REPLY_PAIR)),
    "dumps": lambda: lines(routing.model_dump(mode="json") for routing in ROUTING),
    "array of dumps": lambda: body([routing.model_dump(mode="json") for routing in ROUTING]),
    "dumps in models": lambda: lines({"reward": 1, "rows": routing.model_dump(mode="json")} for routing in ROUTING),
    "npy": lambda: npy(IDS[0], np.asfortranarray(IDS[1].astype(">i8"))),
    "parquet": lambda: parquet(*ROUTING),
}


@pytest.mark.parametrize("wrap", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("kind", KINDS)
def test_kinds(run, kind, wrap):
    Path("in").write_bytes(wrap(KINDS[kind]()))
    assert_holds(run, IDS)


@pytest.mark.native
@pytest.mark.parametrize("kind", ["parquet", "npy", "array"])
def test_kinds_through_a_pipe(run, kind):
    command = [sys.executable, "-m", "routed_experts", "decode", "-", "--reply", "1", "-o", "out.npy"]
    subprocess.run(command, input=KINDS[kind](), check=True)
    np.testing.assert_array_equal(np.load("out.npy"), IDS[1])


@pytest.mark.native
def test_a_signature_that_arrives_a_byte_at_a_time(run):
    command = [sys.executable, "-m", "routed_experts", "decode", "-", "-o", "out.npy"]
    given = gzip.compress(npy(IDS[0]))
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(given[:1])
        time.sleep(1)
        process.communicate(given[1:])
    np.testing.assert_array_equal(np.load("out.npy"), IDS[0])


def test_the_command_reads_its_own_output(run):
    name = REPLIES / "vllm_granite_chat_start10.json"
    run("decode", name, "--start", 10, "-o", "in")
    assert run("inspect", "in", "--start", 10)[1].splitlines()[:2] == [
        "in: npy form, int16 [21, 24, 8] (tokens, layers, top_k), start 10, padding 1",
        "  coverage 100.0%, no problems (assuming 32 experts; --config checks that)",
    ]
    assert "20 tokens compared, 0 changed" in run("diff", name, "in", "--start", 10)[1]


def test_an_array_of_four_dimensions_holds_several(run):
    Path("in").write_bytes(npy(np.stack([IDS[0], IDS[1][-31:]])))
    assert_holds(run, [IDS[0], IDS[1][-31:]])


def test_with_top_k_1_only_the_lengths_show_filler(run):
    assert "padding 0" in run("decode", "in", given=npy(np.zeros((3, 2, 1), int)))[1]
    assert "padding 1" in run("decode", "in", "--prompt-len", 2, "--completion-len", 1)[1]


@pytest.mark.parametrize("kind", ["dumps", "npy", "parquet"])
def test_flags_apply_to_stored_routing(run, kind):
    command = ["decode", "in", "--reply", 0]
    assert "[5, 24, 8]" in run(*command, "--max-seq-len", 5, given=KINDS[kind]())[1]
    assert run(*command, "--prompt-len", 23, "--completion-len", 8, *LAYOUT)[0] == 0
    for flags in (["--layout", "24,8,16"], ["--layout", "20,8,32"], ["--choice", 1], ["--max-seq-len", -1]):
        assert run(*command, *flags)[0] == 2
    assert "covers 31 positions" in run(*command, "--prompt-len", 23, "--completion-len", 9)[2]
    assert run(*command, "--start", 3)[0] == (0 if kind == "npy" else 2)


def test_a_sample_without_routing_loses_only_itself(run):
    status, out, err = run("decode", "in", given=parquet(None, ROUTING[0]))
    assert (status, out.split()[0]) == (2, "in[1]:")
    assert err == "routed-experts: in[0]: the sample was saved without routing\n"


def test_a_failed_request_of_a_batch_is_quoted(run):
    status, out, err = run("decode", "in", given=lines([batch_line(None, "too  long"), batch_line(REPLY_A)]))
    assert (status, out.split()[0], "too  long" in err) == (2, "in:2:", True)


def test_a_list_from_sglang_is_one_reply_with_choices(run):
    name = "sglang_granite_generate_n2.json"
    assert run("decode", "in", "--choice", 1, "-o", "out.npy", *LAYOUT, given=saved(name))[0] == 0
    np.testing.assert_array_equal(np.load("out.npy"), expected(name, 1))
    assert "--choice" in run("decode", "in", "--reply", 1, *LAYOUT)[2]
    for several in (b"\n".join([saved(name)] * 2), b"[%b,%b]" % (saved(name), saved(name))):
        entries = json.loads(run("inspect", "in", "--json", *LAYOUT, given=several)[1])
        assert [(entry["choice"], entry["ok"]) for entry in entries] == [(0, True), (1, True)] * 2


@pytest.mark.parametrize("second", STREAMS)
@pytest.mark.parametrize("first", STREAMS)
@pytest.mark.parametrize("form", ["sse", "lines", "lines with DONE", "array"])
def test_two_streams_in_a_file(run, first, second, form):
    a, b = chunks_of(first), chunks_of(second)
    text = {
        "sse": saved(first) + b": ping\n\ndata: [DONE]\n\n" + saved(second) + b": ping\n\n",
        "lines": b"\n".join(a + b),
        "lines with DONE": b"\n".join([*a, b"[DONE]", *b, b"[DONE]"]),
        "array": b"[%b]" % b",".join(a + b),
    }
    Path("in").write_bytes(text[form])
    assert_holds(run, [expected(first), expected(second)], *LAYOUT)


def test_streams_and_replies_that_interrupt_each_other(run):
    mixed = zip_longest(*map(chunks_of, STREAMS), map(saved, NAMES), fillvalue=b"")
    Path("in").write_bytes(b"\n".join(chain(*mixed)))
    assert_holds(run, [*map(expected, STREAMS), *IDS], *LAYOUT)


def test_a_stream_that_never_ends_does_not_hold_back_the_rest(monkeypatch):
    monkeypatch.setattr(streams, "_IDLE_BYTES_IF_UNFINISHED", 20_000)
    pieces = (f"{line.decode()}\n" for line in [chunks_of(STREAMS[0])[0], *[saved(NAMES[0])] * 20])
    next(items_in_text(pieces))
    assert len(list(pieces)) > 15


GOOD = body(REPLY_A)
DAMAGED_LINES = [
    *(b"junk" + bytes(100), b"\1\2\3 junk", b"junk \xff\xfe"),
    *(GOOD[:end] for end in (1, 5, GOOD.index(b"[") + 1, GOOD.index(b"},") + 1, 5000, -1)),
    *(GOOD[start:] for start in (1, GOOD.index(b"["), 5000)),
    *(GOOD + b"}", GOOD.replace(b"{", b"", 2), GOOD[:5000] + GOOD, b"[" + GOOD[:5000], b"[1, 2"),
    *(b"[INFO] started", b"\xff junk", b"<html>502</html>", b"null", repr(REPLY_A).encode(), b'{"a":' * 1000),
]


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize("line", DAMAGED_LINES, ids=range(len(DAMAGED_LINES)))
def test_a_damaged_line_loses_only_itself(run, line, place):
    text = [GOOD] * 3
    text.insert(place, line)
    status, out, err = run("decode", "in", given=b"\n".join(text) + b"\n")
    assert (status, err.count("\n"), err.split()[1].startswith(f"in:{place + 1}")) == (2, 1, True)
    assert [line.split()[0] for line in out.splitlines()] == [f"in:{n + 1}:" for n in range(4) if n != place]


def test_zero_bytes_from_a_crash_lose_only_their_line_unless_they_begin_the_file(run):
    status, out, _ = run("decode", "in", given=b"\n".join([GOOD, bytes(100), GOOD]))
    assert (status, [line.split()[0] for line in out.splitlines()]) == (2, ["in:1:", "in:3:"])
    status, _, err = run("decode", "in", given=b"\n".join([bytes(100), GOOD]))
    assert (status, err.count("\n"), r"begins '\x00\x00" in err) == (2, 1, True)


def test_text_in_a_windows_code_page_does_not_hide_the_routing(run):
    Path("in").write_bytes(json.dumps(REPLY_A | {"model": "café"}, ensure_ascii=False).encode("cp1252"))
    assert_holds(run, IDS[:1])


def test_lines_that_are_not_json_are_one_error_together(run):
    status, out, err = run("decode", "in", given=b"\n".join([GOOD, *[b"[INFO] waiting"] * 500, b"", GOOD]))
    assert (status, [line.split()[0] for line in out.splitlines()]) == (2, ["in:1:", "in:503:"])
    assert (err.split()[1], err.count("\n"), err.endswith("(skipped to line 501)\n")) == ("in:2:", 1, True)


@pytest.mark.parametrize("first", [b"", b"x", b"{", b"[", b"[{", b'{"a": 1}\n', b"data:"])
def test_random_bytes_are_a_few_lines(run, first):
    status, _, err = run("inspect", "in", given=first + random.Random(0).randbytes(3_000_000))
    assert (status, err.count("\n") <= 3, len(err) < 1000) == (2, True, True), err[:1000]


@pytest.mark.parametrize("descr", ["|V0", "|S0", "<U0", [], "<i2"], ids=str)
@pytest.mark.parametrize(
    "shape", [(10**12,), (10**12, 1, 1), (10**12, 1, 1, 1), (10**12, 0, 8), (10**12, 0, 1, 1)], ids=str
)
def test_an_array_that_claims_much_and_holds_nothing_is_one_line(run, descr, shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape})
    status, _, err = run("inspect", "in", given=file.getvalue())
    assert (status, err.count("\n")) == (2, 1)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_damaged_member_of_an_array_loses_only_itself(run, indent):
    member = json.dumps(REPLY_A, indent=indent).replace("\n", "\n  ")
    cut = member[: member.index("k05VTVBZ")]
    status, out, err = run("decode", "in", given=f"[\n  {member},\n  {cut}\n  {member}\n]".encode())
    assert (status, [line.split()[0] for line in out.splitlines()], err.count("\n")) == (2, ["in[0]:", "in[2]:"], 1)


@pytest.mark.parametrize("kind", ["array", "pretty array", "one document after another", "npy", "gzip"])
def test_a_cut_keeps_what_came_before_it(run, kind):
    whole = gzip.compress(KINDS["lines"]()) if kind == "gzip" else KINDS[kind]()
    status, out, err = run("decode", "in", given=whole[:-1000])
    assert (status, out.count("[31, 24, 8]"), err.count("\n"), "cut off" in err) == (2, 1, 1, True)
    assert "cut off" in run("decode", "in", "-o", "out.npy")[2]
    assert "in: 2 samples, 30 rows, coverage 100.0%, 1 unreadable" in run("inspect", "in")[1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (repr(REPLY_A).encode(), "Python repr"),
        (repr(REPLY_PAIR).encode(), "Python repr"),
        (repr(GOOD).encode(), "Python repr"),
        (b"ChatCompletion(id='chatcmpl-1', choices=[Choice(index=0)])", "Python repr"),
        (body(GOOD.decode()), "encoded twice"),
        (body(saved(STREAMS[0]).decode()), "encoded twice"),
        (body([GOOD.decode()] * 2), "encoded twice"),
        (body(REPLY_PAIR)[:-1], "cut off"),
        (b"<!DOCTYPE html>\n" + b"<p>\n" * 100, "HTML"),
        (pickle.dumps(ROUTING[0]), "pickle"),
        (b"# saved today\n" + GOOD, "begins '# saved today'"),
        (b"PK\3\4", "zip"),
        (b"PAR1 and no more", "damaged"),
        (npy(np.array([None])), "objects"),
        (npy(np.zeros((2, 2, 2))), "integers"),
        (npy(rows(2)[0]), "rank 2"),
        (gzip.compress(GOOD)[:-1], "gzip"),
        (gzip.compress(b""), "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named_in_one_line(run, given, message):
    status, _, err = run("inspect", "in", given=given)
    assert (status, err.count("\n"), message in err) == (2, 1, True), err


TEXT = st.text(alphabet='a\\"{}[],:\n é', max_size=80)
VALUES = st.recursive(TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=6)


@settings(max_examples=100)
@given(st.lists(VALUES, min_size=1, max_size=3), st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 70))
def test_documents_are_found_however_they_are_laid_out_and_cut(values, indent, as_array, size):
    documents = [{"outputs": value, "padding": "x" * 999} for value in values]
    text = lines([documents] if as_array else documents, indent=indent, ensure_ascii=False).decode()
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    assert [json.loads(item.content) for item in items_in_text(pieces)] == documents
