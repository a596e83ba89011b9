"""The guard: protecting what no mount or Landlock grant can.

A mount protects only a file that exists, and the kernel drops it when the host replaces that file.
Landlock cannot protect anything inside a writable folder. Yet the workspace must be writable, and a
new `.git/hooks/pre-commit` or `.mcp.json` in it would run on the host. So the kernel prevents what
it can, and the guard, in the host's process, finds the rest and puts it back within milliseconds.

Two kinds of path are guarded.

- A *fixed* path must stay as it is: one with a `read` or `deny` rule, or Cerco's own code.
  `baseline` records how they must look, a *sweep* finds the differences, and `repair` undoes them.
- A *judged* file may change if the judge passes its content: git's config and hooks, and start-up
  files. `discovery` finds the repositories, `sites` lists the files that the host would act on
  from each such *site*, and `judged` decides.

The life of a judged file
-------------------------
Its *known* version is the last that was the person's or that passed. A new version that does not
pass is *held*: it goes to the quarantine, where the person can read it and let it in (`holding`).
The disk gets a *stand-in*, which is the known version, or a blank if there was none.

Git may have brought the held version, as by a pull, and would take the stand-in for an edit. So
under bubblewrap commands are *shown* the held version, by a mount (`shown`). The file's entry in
the index gets a *mark*, so that no git, inside or on the host, commits the stand-in (`marks`).

Under bubblewrap, most judged files that exist are mounted read-only, and the host never sees a bad
version. Git replaces a file by renaming or removing it, which a mount forbids. The supervisor sends
those calls to `replacing`, which judges its own copy of the content and then acts from the host.
It also refuses an index that would record a stand-in (`staged_stand_ins`) or half of a checkout
(`partial_checkout`). The config, hooks and pointer of the workspace's own repository are
*anchored*: they come back if a command removes them.

Who made a change
-----------------
The kernel does not say who wrote a file. So the guard goes by its state, which `guard` keeps:

    idle  --- a command begins --->  busy  --- a command ends --->  final
      ^                                ^--- other processes remain ---|
      '------------------------------------ none remains -------------'

- Idle: no process is alive in any sandbox of the workspace. A change can only be the person's, and
  becomes the new baseline or known version.
- Busy: a change is taken for the sandbox's, unless a mount or `authorship` proves otherwise. Git
  may be half-way through a file, so one that is missing or still open is left for a moment.
- Final: as busy, but nothing is put off, and the command's result waits for the answer.

Three threads take turns under one lock: the caller's, as a command begins and ends; the guard's
own, which waits on inotify; and the supervisor's.

The races, and what closes each
-------------------------------
- A command changes a file again while it is put right. Every process is paused, and the guard looks
  until a look finds nothing. A repair that is one rename, where git is not at work, comes first.
- A refused link or setting leads to ordinary files. Only that one is undone (`judge.indirect`). The
  others may still be hooks, so they are looked at again during a pause, and never wait for long.
- A command swaps a folder for a link, to steer a repair elsewhere. No link is ever followed.
- A change comes before its folder is watched, inotify drops events, or a mapped file changes with
  no event. Every folder and file has a *stamp*, its inode and change time, which is checked too.
- A command keeps a descriptor to a file that has passed. A file with a writer is judged again and
  again, and gets its mount back only once the sandbox is idle.
- The host replaces a mounted file, and the mount falls off. `mounted` pauses the sandbox and mounts
  it again. If a command has written it in between, the sandbox is stopped.
- A second sandbox starts while the first is busy, and would take that one's work for the person's.
  It takes over the first one's baseline instead (`other_sandboxes`).
- The next git command reads an index before it has its marks. The supervisor has each index marked
  before git renames it into place. Where there can be no supervisor, git waits at the `gate`.
- Cerco is killed. The baseline is in a `journal`, and `recovery` finishes the job from that.

What is left is the time from a write to its repair, which `benchmarks/held.py` measures.
"""
