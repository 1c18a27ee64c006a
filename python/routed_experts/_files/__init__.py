"""Samples in Parquet files."""

from .reading import load
from .writing import save

__all__ = ["load", "save"]
