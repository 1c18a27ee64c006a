"""The `routed-experts` command."""
