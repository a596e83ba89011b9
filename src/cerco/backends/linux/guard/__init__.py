"""What mounts and grants cannot protect: names that do not exist yet, links, files that the host
replaces, and under Landlock everything read-only in a writable folder.

`baseline` records how those paths must look, `sweep` finds the differences, `repair` undoes them,
and `guard` decides when. `mounted` puts back mounts that fell off, and
`journal` lets the next start finish after a crash.
"""
