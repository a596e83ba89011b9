"""Performs some system calls for a landlock sandbox, in place of the namespaces that it lacks.

Landlock can open a TCP port only at every address, a folder only at its own path, and has no say
over a file's mode. So those calls go to the seccomp listener, and the host performs them.

A caller can change its memory and its descriptors while it waits. The host therefore copies each
argument once, judges the copy, acts on the copy and answers with the outcome. A call that is left
to continue is one that the kernel refuses by itself if it turns out to be another: Landlock allows
no TCP port, no /dev/shm and no /dev/pts. Calls that change metadata never continue.

Docker's default profile refuses `pidfd_getfd`, so nothing here takes a descriptor from a caller.
The host makes each socket and terminal itself, and hands over a copy.
"""
