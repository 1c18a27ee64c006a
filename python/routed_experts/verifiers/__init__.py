"""Makes the `verifiers` package read every routing form, and refuse rows that do not fit their tokens."""

from ._hooks import UnsupportedVersionError
from ._install import install, uninstall
from ._sample import sample

__all__ = ["UnsupportedVersionError", "install", "sample", "uninstall"]

# Pickles name these by their module, and spawned workers are handed `install` in one.
for _public in (UnsupportedVersionError, install, sample, uninstall):
    _public.__module__ = __name__
