"""Reading and editing the files of a git repository, which an agent may have written.

Git itself is never run on them, since it would obey whatever the repository's config says.
"""
