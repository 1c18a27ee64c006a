"""From a file of any kind to the items in it: replies, streams, samples and arrays."""
