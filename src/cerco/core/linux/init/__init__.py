"""The program that lives in the sandbox, and spawns and reaps its commands.

It starts on every cold run, as `python -I -S`, so its imports are rationed: no `typing`, `enum`,
`socket` or `signal`. It arrives as compiled code (see `bundle`), and imports only its siblings.
"""
