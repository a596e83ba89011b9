"""Watching a sandbox's system calls, in order to explain what the kernel does with them.

Every call continues to the kernel, which alone decides. A process that misleads the observer
gets a wrong entry in the report, and nothing else.
"""
