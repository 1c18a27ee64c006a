import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from routed_experts import Sample, save
from routed_experts._cli import failure
from routed_experts._values import errors
from wire import GRANITE, REPLIES, body, chat, expected, one_layer, rows, saved, vllm

CHAT = "vllm_granite_chat.json"
STREAM = "sglang_granite_chat_stream.sse"


def test_as_a_module_from_standard_input_without_asserts(tmp_path):
    command = [sys.executable, "-O", "-m", "routed_experts", "decode", "-", "-o", tmp_path / "out"]
    done = subprocess.run(command, input=saved(CHAT), capture_output=True, check=True)
    assert b"vllm form, int16 [31, 24, 8]" in done.stdout
    np.testing.assert_array_equal(np.load(tmp_path / "out"), expected(CHAT).astype(np.int16), strict=True)
    failed = subprocess.run([*command, "--prompt-len", "9"], input=saved(CHAT), capture_output=True)
    assert (failed.returncode, failed.stderr.count(b"\n")) == (2, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/stdout")
def test_a_pipe_gets_the_array_alone():
    command = [sys.executable, "-m", "routed_experts", "decode", REPLIES / CHAT, "-o", "/dev/stdout"]
    done = subprocess.run(command, capture_output=True, check=True)
    wanted = io.BytesIO()
    np.save(wanted, expected(CHAT).astype(np.int16))
    assert done.stdout == wanted.getvalue()
    assert b"vllm form" in done.stderr


def test_flags(run, tmp_path):
    name = "sglang_granite_generate_start10.json"
    (tmp_path / "config.json").write_text(
        '{"num_hidden_layers": 24, "num_experts_per_tok": 8, "num_local_experts": 32}'
    )
    assert run("decode", REPLIES / name, "--start", 10, "--max-seq-len", 15, "--config", ".", "-o", "out.npy")[0] == 0
    assert np.array_equal(np.load("out.npy"), expected(name)[:5])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (CHAT, saved(CHAT).decode()),
        (CHAT, json.dumps(json.loads(saved(CHAT)), indent=2)),
        (STREAM, saved(STREAM).decode()),
        (STREAM, saved(STREAM).decode().replace("data: ", "")),
    ],
    ids=["compact", "pretty", "sse", "chunks"],
)
def test_files_as_people_save_them(run, name, text, newline, encoding):
    given = f"\n\n{text}\n \n".replace("\n", newline).encode(encoding)
    assert run("decode", "in", "--layout", "24,8,32", "-o", "out.npy", given=given)[0] == 0
    assert np.array_equal(np.load("out.npy"), expected(name))


def test_json_lines(run):
    other = "vllm_granite_generate.json"
    status, out, _ = run("decode", "in", given=saved(CHAT) + b"\n\n" + saved(other) + b"\n")
    assert (status, [line.split()[0] for line in out.splitlines()]) == (0, ["in:1:", "in:3:"])
    assert "--reply" in run("decode", "in", "-o", "out.npy")[2]
    assert "from 0 to 1" in run("decode", "in", "--reply", 2)[2]
    assert run("decode", "in", "--reply", 1, "-o", "out.npy")[0] == 0
    assert np.array_equal(np.load("out.npy"), expected(other))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"<!DOCTYPE html>\n<title>502</title>", "HTML page"),
        (saved(CHAT)[:5000], "cut off"),
        (saved(STREAM)[:5000], "cut off"),
        (saved(CHAT).decode().encode("utf-16")[:5001], "cut off"),
        (b"", "empty"),
        (b'{"error": {"message": "two\\nlines"}}', "two lines"),
        (saved(STREAM), "--config"),
        (saved("vllm_granite_chat_start10.json"), "--start"),
        (saved("vllm_granite_chat_stream.sse"), "does not stream routing"),
        (body(chat(1, 1)), "no routing"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_is_one_line_and_keeps_the_output(run, tmp_path, given, message):
    (tmp_path / "out.npy").write_text("earlier")
    status, _, err = run("decode", "in", "-o", "out.npy", given=given)
    assert (status, err.count("\n"), (tmp_path / "out.npy").read_text()) == (2, 1, "earlier")
    assert message in err
    assert set(os.listdir()) <= {"in", "out.npy"}


def test_the_input_is_never_overwritten(run, tmp_path):
    assert run("decode", "in", "-o", "in", given=saved(CHAT))[0] == 2
    assert (tmp_path / "in").read_bytes() == saved(CHAT)


def test_inspect(run, tmp_path):
    status, out, err = run("inspect", REPLIES / CHAT, REPLIES / "vllm_tiny300_chat.json", "--plot", "load.png")
    assert (status, err, out.count("coverage 100.0%, no problems"), out.count("Expert load")) == (0, "", 2, 2)
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")


def test_inspect_reports_problems_and_goes_on_after_a_bad_line(run):
    faulty = body(chat(3, 2, vllm(one_layer([0, 0], [0, 0], [9, 1], [2, 1]))))
    status, out, _ = run("inspect", "in", "--layout", "1,2,8", given=faulty)
    assert status == 1
    assert "uncaptured: tokens 0 to 1" in out
    assert "out_of_range: token 2, layer 0" in out
    status, out, _ = run(
        "inspect", "in", "--json", given=b"\n".join([faulty, b"{", saved("vllm_granite_generate_n2.json")])
    )
    entries = json.loads(out)
    assert (status, [entry["ok"] for entry in entries]) == (2, [False, False, True, True])
    assert (entries[0]["coverage"], entries[3]["choice"], np.sum(entries[3]["expert_load"])) == (0.5, 1, 53 * 24 * 8)


def report_of(run, *routings, flags=()):
    save("in", [Sample(range(41), ids) for ids in routings])
    status, out, _ = run("inspect", "in", *flags)
    return status, out.partition("\n\nExpert load")[0].splitlines()


def test_a_file_of_healthy_samples_is_one_line(run):
    assert report_of(run, *[rows(40, GRANITE)] * 30) == (
        0,
        ["in: 30 samples, 1,200 rows, coverage 100.0%, no problems (assuming 32 experts; --config checks that)"],
    )
    assert run("inspect", "in", "--reply", 3)[1].startswith("in[3]: parquet form")
    assert len(json.loads(run("inspect", "in", "--json")[1])) == 30


def test_only_what_is_wrong_in_a_file_gets_lines_of_its_own(run):
    healthy, half = rows(40, GRANITE), rows(40, GRANITE)
    half[:20] = 0
    status, lines = report_of(run, healthy, half, None, healthy, healthy, flags=["--layout", "24,8,32"])
    assert (status, lines[0].split()[0], lines[2]) == (2, "in[1]:", "  - uncaptured: tokens 0 to 19, every MoE layer")
    assert lines[3:] == ["in: 5 samples, 160 rows, coverage 87.5%, 1 with problems, 1 unreadable or without routing"]


def test_layers_of_zeros_in_every_sample_are_listed_once(run):
    ids = rows(40, GRANITE)
    ids[:, 1::2] = 0
    _, lines = report_of(run, ids, ids, ids)
    assert lines[1].startswith("  12 of 24 layers are all zero")
    assert lines[2:] == ["in: 3 samples, 120 rows, 3 with layers that are all zero"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(run, monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    run("inspect", "in", given=saved(CHAT) + b" " * (32 << 20))
    assert ("100%" in sys.stderr.getvalue()) == is_terminal


@pytest.mark.parametrize("zero", [range(12), range(12, 24), range(0, 24, 2)], ids=str)
def test_half_the_layers_at_zero_do_not_read_as_healthy(run, zero):
    ids = rows(4, GRANITE)
    ids[:, zero] = 0
    status, out, _ = run("inspect", "in", "--layout", "24,8,32", given=body(chat(3, 2, vllm(ids))))
    assert (status, out.splitlines()[1]) == (1, "  coverage 50.0%, 12 problems")
    verdict = run("inspect", "in")[1].splitlines()[1]
    assert verdict.startswith("  12 of 24 layers are all zero")
    assert "100" not in verdict
    assert "no problems" not in verdict


def test_repeated_rows_are_stuck_unless_the_text_repeats(run):
    reply = chat(60, 8, vllm(np.repeat(rows(1, GRANITE), 67, axis=0)))
    reply["choices"][0]["token_ids"] = [7] * 8
    assert run("inspect", "in", given=body(reply))[0] == 0
    status, out, _ = run("inspect", "in", given=body(reply | {"prompt_token_ids": list(range(60))}))
    assert (status, "stuck" in out) == (1, True)


@pytest.mark.parametrize("command", [["inspect", "in"], ["inspect", "in", "--json"], ["diff", "in", "in"]])
@pytest.mark.parametrize("shape", [[0, 2**28, 1], [0, 1, 2**28]])
@pytest.mark.parametrize("in_a_reply", [True, False])
def test_a_huge_shape_without_data_is_refused(run, command, shape, in_a_reply):
    payload = {"data": "", "shape": shape}
    status, _, err = run(*command, given=body(chat(1, 0, payload) if in_a_reply else payload))
    assert (status, err.count("\n"), str(2**28) in err) == (2, 1, True)


def test_a_small_reply_cannot_ask_for_a_huge_table_of_load(run):
    status, _, err = run("inspect", "in", given=body(chat(1, 1, vllm(np.full((1, 50_000, 1), 32767), "uint16"))))
    assert (status, "more than any model" in err) == (2, True)


def test_every_remedy_has_the_commands_own_words():
    assert failure.ADVICE.keys() == errors.ADVICE.keys()
    assert [advice for advice in failure.ADVICE.values() if "=" in (advice or "")] == []


def test_inspect_shows_a_dense_layer_that_holds_real_ids(run):
    config = {"num_hidden_layers": 24, "num_experts_per_tok": 8, "n_routed_experts": 32, "first_k_dense_replace": 1}
    Path("config.json").write_text(json.dumps(config))
    status, out, _ = run("inspect", REPLIES / CHAT, "--config", ".")
    assert (status, "not_dense" in out, "layer 0" in out) == (1, True, True)


@pytest.mark.parametrize("command", ["decode", "inspect"])
@pytest.mark.parametrize("in_a_reply", [True, False])
def test_ids_that_were_wrapped_to_a_byte_are_refused(run, command, in_a_reply):
    ids = (np.arange(64 * 2 * 2) % 256).astype(np.uint8).reshape(64, 2, 2)
    np.save(array := io.BytesIO(), ids)
    given = body(chat(60, 5, vllm(ids))) if in_a_reply else array.getvalue()
    status, _, err = run(command, "in", "--layout", "2,2,512", given=given)
    assert (status, "wrapped" in err) == (2, True)
    assert run(command, "in", "--layout", "2,2,256")[0] == 0
