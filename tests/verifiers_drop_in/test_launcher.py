"""`routed-experts run`, on a stand-in for verifiers. tests/integration/verifiers runs it on the real env servers."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import routed_experts

pytestmark = [pytest.mark.native, pytest.mark.skipif(os.name != "posix", reason="uses sh and signals")]

RUN = [sys.executable, "-m", "routed_experts", "run"]

# Shows each call of `install`, and whether verifiers had been imported whole by then.
SPYING_VERIFIERS = """
import routed_experts.verifiers
routed_experts.verifiers.install = lambda layout, transport: print("install", layout, transport, is_whole, flush=True)
is_whole = True
"""
INSTALLED = "install None httpx True\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "verifiers").mkdir()
    (tmp_path / "verifiers" / "__init__.py").write_text(SPYING_VERIFIERS)
    (tmp_path / "verifiers" / "v1.py").write_text("print('v1')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep if os.environ.get("PYTHONPATH") else None)
    return tmp_path


def run(*words, **options):
    return subprocess.run([*RUN, *map(str, words)], capture_output=True, text=True, timeout=60, **options)


def python(code, *flags):
    result = run(*flags, "--", sys.executable, "-c", code)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.usefixtures("folder")
def test_it_installs_once_when_verifiers_is_imported():
    code = "print('before'); import verifiers.v1, verifiers; print(type(verifiers.__spec__.loader).__name__)"
    assert python(code) == f"before\n{INSTALLED}v1\nSourceFileLoader\n"


@pytest.mark.usefixtures("folder")
def test_looking_for_verifiers_installs_nothing():
    code = "import importlib.util as u; s = u.find_spec('verifiers'); print(s.loader.is_package('verifiers'))"
    assert python(code + "; import verifiers") == f"True\n{INSTALLED}"


def test_the_flags_reach_install(folder):
    shown = python("import verifiers", "--layout", "4,2,8", "--transport", "aiohttp")
    assert shown == f"install {routed_experts.MoeLayout(4, 2, 8)} aiohttp True\n"
    config = {"num_hidden_layers": 4, "num_experts_per_tok": 2, "n_routed_experts": 8, "first_k_dense_replace": 1}
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "deepseek_v3"}))
    shown = python("import verifiers", "--config", folder)
    assert shown == f"install {routed_experts.MoeLayout(4, 2, 8, [0])} httpx True\n"


def test_it_reaches_a_spawned_process_under_a_shell_in_another_folder(folder):
    (folder / "main.py").write_text(
        "import importlib, multiprocessing\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=importlib.import_module, args=['verifiers']).start()"
    )
    result = run("--", "sh", "-c", 'cd / && "$0" "$1"; true', sys.executable, folder / "main.py")
    assert (result.stdout, result.stderr) == (INSTALLED, "")


@pytest.mark.usefixtures("folder")
def test_other_processes_import_nothing_more_and_keep_their_path():
    code = "import sys; print(sorted(set(sys.modules) - {'sitecustomize'}), sys.path)"
    assert python(code) == subprocess.check_output([sys.executable, "-c", code], text=True)


def test_an_existing_sitecustomize_still_runs_once(folder):
    (folder / "sitecustomize.py").write_text("import sys\nsys.runs = getattr(sys, 'runs', 0) + 1\nname = 'theirs'")
    code = "import sys, sitecustomize, verifiers; print(sys.runs, sitecustomize.name)"
    assert python(code) == f"{INSTALLED}1 theirs\n"


def test_an_existing_sitecustomize_that_fails_is_reported_and_does_not_stop_the_drop_in(folder):
    (folder / "sitecustomize.py").write_text("import sys\nif '-c' in sys.orig_argv: import no_such_module")
    result = run("--", sys.executable, "-c", "import verifiers")
    assert result.stdout == INSTALLED
    assert "no_such_module" in result.stderr


@pytest.mark.usefixtures("folder")
def test_the_inner_of_two_runs_holds():
    shown = python("import verifiers", "--layout", "4,2,8", "--", *RUN)
    assert shown == INSTALLED


def test_an_environment_without_the_package_borrows_it(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (folder / part.name).symlink_to(part)
    (folder / "verifiers" / "__init__.py").write_text("__version__ = '0.0.1'")
    keep_only_ours = 'PYTHONPATH="${PYTHONPATH%%:*}:$1" "$0" -c "import verifiers"'
    result = run("--", "sh", "-c", keep_only_ours, folder / "venv" / "bin" / "python", folder)
    assert "UnsupportedVersionError: cannot make the rows right on verifiers 0.0.1" in result.stderr


def test_a_refusal_fails_every_import_of_verifiers(folder):
    (folder / "verifiers" / "__init__.py").write_text("")
    code = "try: import verifiers\nexcept RuntimeError as error: print(type(error).__name__)\nimport verifiers"
    result = run("--", sys.executable, "-c", code)
    assert (result.returncode, result.stdout) == (1, "UnsupportedVersionError\n")


def test_without_verifiers_its_import_fails_as_ever():
    result = run("--", sys.executable, "-c", "import sys; sys.path.clear(); import verifiers")
    assert "ModuleNotFoundError: No module named 'verifiers'" in result.stderr


def test_arguments_input_and_exit_code_pass_through():
    result = run("--", "sh", "-c", 'cat; printf "[%s]" "$@"; exit 42', "sh", "--layout", "", "a b", "--", input="in")
    assert (result.returncode, result.stdout) == (42, "in[--layout][][a b][--]")
    assert run("sh", "-c", "exit 3").returncode == 3


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1", "SIGPIPE"])
def test_a_signal_reaches_the_command_and_shows_in_the_exit_code(name):
    with subprocess.Popen([*RUN, "--", "sh", "-c", "echo ready; exec sleep 30"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.Signals[name])
        assert process.wait(20) == -signal.Signals[name]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "needs a command"),
        (["--"], 2, "needs a command"),
        (["--layout", "4,2", "--", "true"], 2, "three numbers"),
        (["--layout", "4,9,8", "--", "true"], 2, "top_k"),
        (["--config", "no-such-folder", "--", "true"], 2, "no-such-folder"),
        (["--config", "a", "--layout", "4,2,8", "--", "true"], 2, "not allowed with"),
        (["--transport", "curl", "--", "true"], 2, "invalid choice"),
        (["--", "no-such-program"], 127, "cannot run 'no-such-program'"),
        (["--", __file__], 126, "Permission denied"),
    ],
)
def test_bad_input_gets_one_line(words, status, message):
    result = run(*words)
    assert (result.returncode, len(result.stderr.splitlines())) == (status, 1)
    assert message in result.stderr
