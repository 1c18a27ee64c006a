"""What the installed verifiers has. The tests run on every version of the table, whose modules differ."""

from importlib import import_module
from importlib.metadata import version

from packaging.version import Version

VERIFIERS = Version(version("verifiers"))
RENDERERS = Version(version("renderers"))

BEFORE_0_3 = VERIFIERS.release < (0, 3)
BEFORE_0_3_1 = VERIFIERS.release < (0, 3, 1)
BEFORE_0_4 = VERIFIERS.release < (0, 4)
IS_OLDEST = VERIFIERS.release == (0, 2, 0)
CHECKS_LOGPROBS = RENDERERS.release >= (0, 1, 9)
HAS_KEPT_TOKENS = RENDERERS.release < (0, 1, 12)
HAS_COMPACT_LOGPROBS = RENDERERS.release >= (0, 2)
HAS_LEGACY_RENDERER_CLIENT = BEFORE_0_4 and RENDERERS.release < (0, 1, 12)

LEGACY = "verifiers" if BEFORE_0_3_1 else "verifiers.legacy"


def legacy(module):
    return import_module(f"{LEGACY}.{module}")
