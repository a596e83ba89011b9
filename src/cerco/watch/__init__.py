"""`cerco watch`: a live view of the running sandboxes, in which one key answers a request."""
