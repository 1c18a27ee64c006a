"""pyarrow, which is optional, and the schema of our files in its terms."""

from contextlib import suppress
from importlib import import_module
from typing import Any

from .row import FORMAT_VERSION

VERSION_KEY = b"routed_experts.format_version"
# Set on a column of lists whose values were numpy arrays, which `load` then gives back.
ARRAY_KEY = b"routed_experts.from_numpy"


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


def schema(pa: Any, extra_fields: list[Any]) -> Any:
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
        "extra_nan_keys": pa.list_(pa.string()),
        "checksum": pa.int64(),
    }
    return pa.schema([*ours.items(), *extra_fields], metadata={VERSION_KEY: str(FORMAT_VERSION)})


def array_dtype(pa: Any, field: Any) -> Any:
    """The dtype of the numpy arrays that a column was saved from, or None if it holds other values."""
    is_marked = ARRAY_KEY in (field.metadata or {}) and pa.types.is_list(field.type)
    return field.type.value_type.to_pandas_dtype() if is_marked else None
