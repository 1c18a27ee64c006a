"""Makes the `verifiers` package read every routing form, and refuse rows that do not fit their tokens."""

from .._values.public_name import publish
from ._hooks import UnsupportedVersionError
from ._install import install, uninstall
from ._sample import sample

__all__ = ["UnsupportedVersionError", "install", "sample", "uninstall"]

publish(__name__, UnsupportedVersionError)
