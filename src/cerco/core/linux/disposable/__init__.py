"""A sandbox that shares nothing and leaves nothing: bubblewrap, with an overlay on all it shows.

`view` turns the rules into layers and mounts, and `plan` starts them. `storage` owns the one host
folder that takes every write. `linux/overlay_calls.py` makes up for what an overlay cannot do.
"""
