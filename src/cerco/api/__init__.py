"""The ways into a sandbox, and the `Session` that joins the packages below. Start in `session.py`.

A command reaches a session from the library (`sync`, `aio`, then `execution` or `process`), from
`cerco run` (`attached`), or through the keeper of a named sandbox (`named`).
"""
