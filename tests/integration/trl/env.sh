# Sourced by what needs TRL.
TRL_PINS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/pins.txt
source "$(dirname "$TRL_PINS")/../torch_env.sh"
source "$(dirname "$TRL_PINS")/../overlay.sh"
TRL_OLDEST=1.11.0 TRL_NEWEST=1.20.0

# use_trl VERSION: puts that TRL on PYTHONPATH, for $TORCH_VENV/bin/python. Call prepare_torch_venv first.
use_trl() { use_overlay "trl-$1" "$TRL_PINS" "trl==$1"; }
