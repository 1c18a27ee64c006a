"""Reads a model's layout from its Hugging Face config."""
