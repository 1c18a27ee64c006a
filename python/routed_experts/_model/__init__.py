"""The values that everything else speaks in: layouts, routing, samples and errors."""
