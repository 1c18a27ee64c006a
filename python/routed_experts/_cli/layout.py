"""The flags that describe the model, which every command has."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from routed_experts import MoeLayout, RoutingError


def add_layout_flags(command: ArgumentParser) -> None:
    model = command.add_mutually_exclusive_group()
    model.add_argument("--config", type=Path, help="the model's config.json or its folder")
    model.add_argument("--layout", metavar="L,K,E", help="layers, top-k and experts; SGLang needs this or --config")


def layout_of(args: Namespace) -> MoeLayout | None:
    if args.config is not None:
        return MoeLayout.from_config(args.config)
    if args.layout is None:
        return None
    try:
        layers, top_k, num_experts = map(int, args.layout.split(","))
    except ValueError:
        raise RoutingError(f"--layout: expected three numbers such as 48,8,128, got {args.layout!r}") from None
    return MoeLayout(layers, top_k, num_experts)
