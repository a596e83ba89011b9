"""The `bubblewrap` and `landlock` backends, and what they share."""
