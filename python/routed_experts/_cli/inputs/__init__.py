"""From a file of any kind to the items in it: replies, streams, samples and arrays."""

from .files import read_items
from .item import Chunks, Dump, Item

__all__ = ["Chunks", "Dump", "Item", "read_items"]
