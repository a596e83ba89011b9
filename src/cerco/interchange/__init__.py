"""Policies from and to the formats of other sandboxes.

A source is JSON of up to 1 MiB, in any encoding that a policy may have. Comments are refused, as in
MXC and srt. A repeated key is an error for MXC, while for srt the last one counts. Where those two
differ between systems, an import follows the system that it runs on, or MXC's `containment`.
Windows paths such as C:\\work become C:/work on any system.

A rule that cannot be kept is a *loss*, and any other difference is a *note*. Each is worded where
it is found. The packages `mxc` and `srt` open with what becomes of the rules that are kept.
"""
