"""Watching a sandbox's system calls, in order to explain what the kernel does with them.

A watched call normally continues to the kernel, where the mounts and Landlock decide it. A process
that misleads the observer then gets a wrong entry in the report, and nothing else. The host answers
these calls itself instead:

- Those that the supervisor or the emulator performs. Their modules say why that is safe.
- Opening a named pipe on a read-only mount for writing, which the kernel would allow. It fails,
  unless the caller changes the path meanwhile; the coverage states that gap.
- Making a socket of a family that the landlock backend refuses. For a stream, the caller gets a
  *decoy*: a Unix socket whose other end is closed, so that `connect` can show where the program was
  heading. That call then fails too, unless it is to the address at which the host answers 403.
"""
