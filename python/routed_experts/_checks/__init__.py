"""Looks for faults in routing, compares two routings, and counts the load on each expert."""
