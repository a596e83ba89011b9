"""Requests for more access, and a person's decisions on them.

1. A command in the sandbox writes a request to the host (`wire`, and `mailbox` without a FIFO).
2. The sandbox's `handler` receives it. `judge` says whether an approval could grant it, `intake`
   puts it in the `store`, and `notifying` tells the person.
3. The person answers from another process (`answering`), or a callback does. Both are `decisions`.
4. The handler sees the answer in the store, applies the `grant` and sends one of the `replies`. A
   grant that this sandbox cannot take is `pending` for the workspace's next run.
"""
