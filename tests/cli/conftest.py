import pytest

from routed_experts._cli.main import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, with `given` in the file "in". Gives the exit code, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, given=None):
        if given is not None:
            (tmp_path / "in").write_bytes(given)
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run
