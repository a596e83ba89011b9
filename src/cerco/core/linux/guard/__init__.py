"""What mounts and grants cannot protect: names that do not exist yet, links, files that the host
replaces, and under Landlock everything read-only in a writable folder.

Two kinds of path are guarded, and `guard` decides when each is looked at.

- Fixed paths must stay as they are: a `read` or `deny` rule, or Cerco's own code. `baseline`
  records how they must look, `sweep` finds the differences, and `repair` undoes them.
- Judged files may change, if the content passes: git's hooks and config, and start-up files.
  `survey` and `sites` find them, and `judged` keeps each new version or holds it for the person.
  Most are mounted read-only as well. `supervisor` lets git replace those, and `rewriting` lets
  tools write some in place. `marks` keeps git
  from committing what the guard has done, and `partial` what it could not check out.
  `staging` keeps it from staging a stand-in. Where nothing can listen, `gate` steps in.
  `authorship` knows some of the person's files from the sandbox's.

`mounted` puts back mounts that fell off, and `journal` lets `recovery` finish after a crash.
"""
