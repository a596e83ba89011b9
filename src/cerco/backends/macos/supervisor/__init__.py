"""A process outside the sandbox that starts its commands, and ends them when the host has gone.

It is `python -I -S` in a session of its own. No profile lets a command signal it, and no command
holds one of its sockets. Only `marks` is particular to macOS.
"""
