"""Checkpoints and reviewed runs: recording what changed in a workspace, and changing it back."""
