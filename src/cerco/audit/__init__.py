"""The hash-chained log of what sandboxes ran, and what they were refused.

`log` writes it in the bytes of `entry_format`, and `reader` reads it and verifies its `chain`.
"""
