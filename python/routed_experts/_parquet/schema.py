"""Our columns in each version of the format, and pyarrow, which is optional."""

from contextlib import suppress
from importlib import import_module
from typing import Any

from .._values.errors import FormatError

FORMAT_VERSION = 3
VERSION_KEY = b"routed_experts.format_version"
REQUIRED_COLUMNS = (
    "format_version",
    "token_ids",
    "routing",
    "routing_stored_as",
    "routing_shape",
    "routing_dtype",
    "routing_start",
    "routing_padding",
)
# Any other column is the user's. So in version 1, one that is named "logprobs" is too.
COLUMNS = {
    1: (*REQUIRED_COLUMNS, "checksum"),
    2: (*REQUIRED_COLUMNS, "generated", "logprobs", "extra_nan_keys", "checksum"),
    3: (*REQUIRED_COLUMNS, "generated", "logprobs", "extra_json", "extra_hints", "checksum"),
}
RESERVED_NAMES = frozenset().union(*COLUMNS.values())


def import_pyarrow() -> tuple[Any, Any]:
    """The modules `pyarrow` and `pyarrow.parquet`."""
    try:
        modules = import_module("pyarrow"), import_module("pyarrow.parquet")
    except ImportError as error:
        advice = "Parquet files need pyarrow: install it, or this package's [parquet] extra"
        raise ImportError(advice, name="pyarrow") from error
    # pyarrow would import pandas itself a moment later, in native code that swallows a KeyboardInterrupt.
    with suppress(Exception):
        import_module("pandas")
    return modules


def arrow_schema(pa: Any, extra_fields: list[Any]) -> Any:
    ours = {
        "format_version": pa.int32(),
        "token_ids": pa.list_(pa.int32()),
        "routing": pa.binary(),
        "routing_stored_as": pa.string(),
        "routing_shape": pa.list_(pa.int64()),
        "routing_dtype": pa.string(),
        "routing_start": pa.int64(),
        "routing_padding": pa.int64(),
        "generated": pa.list_(pa.bool_()),
        "logprobs": pa.list_(pa.float32()),
        "extra_json": pa.string(),
        "extra_hints": pa.string(),
        "checksum": pa.int64(),
    }
    return pa.schema([*ours.items(), *extra_fields], metadata={VERSION_KEY: str(FORMAT_VERSION)})


def check_format_version(version: int) -> None:
    if version not in COLUMNS:
        advice = ": upgrade routed-experts" if version > FORMAT_VERSION else ""
        raise FormatError(
            f"expected format version {FORMAT_VERSION} or older, got {version}{advice}",
            field="format_version",
            expected=FORMAT_VERSION,
            got=version,
        )
