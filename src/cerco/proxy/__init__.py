"""The only way out of a sandbox: a proxy in the host process, with a thread per connection.

Nothing here is imported by a run that has no network rules.
"""
