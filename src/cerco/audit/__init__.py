"""The hash-chained log of what sandboxes ran, and what they were refused."""
