import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from routed_experts._cli.main import main
from wire import REPLIES, body, chat, expected, one_layer, saved, vllm

CHAT = "vllm_granite_chat.json"
STREAM = "sglang_granite_chat_stream.sse"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, given=None):
        if given is not None:
            (tmp_path / "in").write_bytes(given)
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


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


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(run, monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    run("inspect", "in", given=saved(CHAT) + b" " * (32 << 20))
    assert ("100%" in sys.stderr.getvalue()) == is_terminal


def test_diff(run):
    name = "vllm_granite_generate_n2.json"
    assert run("diff", REPLIES / name, REPLIES / name)[0] == 0
    status, out, _ = run("diff", REPLIES / name, REPLIES / name, "--choice-b", 1, "--json")
    changed = (np.sort(expected(name, 0)) != np.sort(expected(name, 1))).any(axis=2)
    assert (status, json.loads(out)["per_layer"]) == (1, changed.sum(axis=0).tolist())
