"""Samples in Parquet files, one to a row."""
