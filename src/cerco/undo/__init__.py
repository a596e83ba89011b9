"""Checkpoints and reviewed runs: recording what changed in a workspace, and changing it back."""

# In the state folder. Each piece of work under way has a marker there; see `markers`.
UNFINISHED = "changes/unfinished"
