"""The arguments that bubblewrap always gets."""

NAMESPACES = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"),
    *("--unshare-cgroup-try", "--as-pid-1", "--chdir", "/"),
)
# The init makes its own root, with capabilities that it then gives up. It keeps /dev and /proc, and
# cuts the rest from the host's files, which it finds at /sys. They must not be writable where the
# init's own program is started from, as /proc/self/exe leads back to that mount.
FOR_INIT = (
    *("--cap-add", "ALL", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
    *("--dev-bind", "/", "/sys"),
)
