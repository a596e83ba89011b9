"""Container images, as root folders for disposable sandboxes.

`sources` tells what kind of image a name means. `skopeo` has that program fetch it and verify its
layers. `layers` reads those into one tree in memory, which `unpacking` writes out. `store` keeps
the result in Cerco's state folder, where no sandbox can change it.
"""
