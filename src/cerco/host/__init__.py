"""The host's side of things: paths, state folders and careful file access."""
