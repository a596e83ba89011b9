"""Checkpoints and reviews: recording what a run changed in a workspace, and changing it back.

`api/change_tracker.py` drives the recording, and `handles` is what the library and the commands use
afterwards. An *entry* is what is at a path, and an *edit* is a path with its entry before and
after (`entries`, and `edits` for long lists). An edit is *contested* if it may not be the run's.

A checkpoint, in which the run writes to the workspace itself:
1. `locking` takes the workspace's `store`. The run gets a record (`runs`) with what the policy says
   of each path (`boundary`), and a marker (`markers`) by which `recovery` notices a kill.
2. If nothing has changed since the last run, `scan_cache` says so, for a large workspace with
   `parallel_check`. Otherwise `scan` stores a new tree, without what `budget` and `remakeable`
   leave out. `notices` tells the person what that is.
3. During the run, `point_timer` has restore `points` taken, and `idle` notes when no command runs.
4. `run_recording.conclude` scans again, and keeps the edits that `compare` finds. `retention` drops
   old runs, and `packing` frees their space. If git's data lies outside the workspace,
   `outside_refs` notes which references moved there.

A review, in which the run writes to an overlay:
1. `review_start` makes the overlay, and `held_layer` a layer in it that shows the held versions.
2. `run_recording.conclude` has `overlay` read the upper folder as edits, which wait in the store.

An apply makes a run's edits, and an undo makes their reverse. Both are `actions.install`:
1. `plan` chooses the edits. It leaves the person's own changes (`authors`) and keeps git's folders
   sound (`repositories`, `git_index`, `branches`). `protected` asks the judge about an
   `edited_tree`, and `refusals` decides what becomes of a refused version. `planner` finds the
   conflicts.
2. `journal` makes all the edits or none, by way of `staging`. `holding` updates what is held, and
   `audit` writes to the log. The action is recorded as a run, so it can be undone in turn.

Showing edits: `change` describes them, and `patch` and `lines` write them for git. `disposable`
reads a disposable sandbox's edits with `gitignore`, and needs no store. `discarded` tells of a
discarded file that a review's commits still hold.

Beneath all that: `cursor` walks a tree without following links, `reader` makes an entry of a path
with its `attributes`, `blocks` hashes, `objects` stores contents, and `system` has the calls that
differ between systems.
"""

# In the state folder. Each piece of work under way has a marker there; see `markers`.
UNFINISHED = "changes/unfinished"
