"""pyarrow, which is optional, and the schema of our files in its terms."""

from importlib import import_module
from typing import Any

from .._model.row import FORMAT_VERSION

VERSION_KEY = b"routed_experts.format_version"


def import_pyarrow() -> tuple[Any, Any]:
    """The modules `pyarrow` and `pyarrow.parquet`."""
    try:
        return import_module("pyarrow"), import_module("pyarrow.parquet")
    except ImportError as error:
        advice = "Parquet files need pyarrow: install it, or this package's [parquet] extra"
        raise ImportError(advice, name="pyarrow") from error


def schema(pa: Any) -> Any:
    return pa.schema(
        {
            "format_version": pa.int32(),
            "token_ids": pa.list_(pa.int32()),
            "routing": pa.binary(),
            "routing_stored_as": pa.string(),
            "routing_shape": pa.list_(pa.int64()),
            "routing_dtype": pa.string(),
            "routing_start": pa.int64(),
            "routing_padding": pa.int64(),
            "checksum": pa.int64(),
        },
        metadata={VERSION_KEY: str(FORMAT_VERSION)},
    )
