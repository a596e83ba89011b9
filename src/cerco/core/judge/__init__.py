"""Decides about the files that git, an editor or another agent on the host would run unasked.

Every backend and `cerco apply` put the same two questions to it, and neither answer does any I/O:

- `inventory`: which files would the host act on, if it opened this folder? Whatever leads
  elsewhere is followed, so the repository behind a `.git` file or a local remote is judged too.
- `verdict`: may this version of such a file stay, and if not, what takes its place?

`settings` holds the tables of git's keys, and `editors` those of start-up files. `places` says
where repositories are looked for, and `indirect` which files are judged only because another leads
to them. Only two modules touch the disk: `inputs` hands the judge the files, and `git_history`
tells which versions the person's own commits hold. The cases are in tests/core/judge/test_judge.py.

Here `top` is the top of a work tree, and `data` is the git folder with the objects, references and
config, which all work trees of a repository share. Git calls that the common directory.
"""
