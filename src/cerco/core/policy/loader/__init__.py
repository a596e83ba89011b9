"""Reads policies and the disk, and resolves them into a `Perimeter`."""
