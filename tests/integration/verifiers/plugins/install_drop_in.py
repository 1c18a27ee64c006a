"""A pytest plugin that installs the drop-in before upstream's tests are imported."""

import routed_experts.verifiers

routed_experts.verifiers.install()
