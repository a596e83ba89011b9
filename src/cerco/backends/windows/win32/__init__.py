"""Thin wrappers of the Win32 API, for 64-bit Windows 10 and later.

`constants`, `structures` and `prototypes` load anywhere, and are checked against the C headers.
"""
