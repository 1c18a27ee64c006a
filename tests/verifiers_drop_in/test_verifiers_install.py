"""What the drop-in does where verifiers is absent or unknown. tests/integration/verifiers has the real packages."""

import subprocess
import sys
import types

import pytest

from routed_experts import RoutingError
from routed_experts.verifiers import UnsupportedVersionError, install


@pytest.fixture
def fake_module(monkeypatch):
    def add(name, **members):
        module = types.ModuleType(name)
        vars(module).update(members)
        monkeypatch.setitem(sys.modules, name, module)
        return module

    return add


def test_importing_loads_none_of_the_packages_that_it_wraps(tmp_path):
    packages = ["verifiers", "renderers", "openai", "httpx", "httpx_aiohttp", "pydantic"]
    for name in packages:
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('imported {name}')")
    code = "import sys; sys.path.insert(0, sys.argv[1]); import routed_experts.verifiers as v; v.uninstall()"
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_without_verifiers(monkeypatch):
    monkeypatch.setitem(sys.modules, "verifiers", None)
    with pytest.raises(ImportError, match="verifiers"):
        install()


@pytest.mark.parametrize("version", ["0.1.14", "0.4.1", "0.4.0.dev3", "0.0.0+unknown"])
def test_a_refusal_names_the_version_and_what_is_missing(fake_module, version):
    fake_module("verifiers", __version__=version)
    with pytest.raises(UnsupportedVersionError) as caught:
        install()
    assert f"verifiers {version}, so nothing was patched: cannot wrap renderers.client" in str(caught.value)


def test_an_unknown_signature_patches_nothing(fake_module):
    def parse_generate_response(raw): ...

    async def generate(request): ...

    fake_module("verifiers", __version__="0.4.0+local")
    client = fake_module("renderers.client", parse_generate_response=parse_generate_response, generate=generate)
    with pytest.raises(UnsupportedVersionError, match=r"renderers\.client\.generate.*got async \(request\)"):
        install()
    assert (client.parse_generate_response, client.generate) == (parse_generate_response, generate)


def test_bad_arguments():
    with pytest.raises(TypeError, match="MoeLayout"):
        install(layout=(48, 8, 128))
    with pytest.raises(RoutingError, match="'httpx' or 'aiohttp'"):
        install(transport="curl")
