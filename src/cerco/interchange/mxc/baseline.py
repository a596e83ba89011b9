"""What MXC's bubblewrap backend gives every command, whatever the configuration."""

from cerco.core.policy.presets import BASE

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
READABLE = (
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc"),
    *("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib32", "/usr/lib64", "/usr/libexec"),
    "/usr/share",
)
# What Cerco's strict preset shows beyond that. On macOS, MXC shows the rest of its list as well.
ONLY_IN_STRICT = (
    *("/usr/local", "/usr/include", "/usr/src", "/usr/games"),
    *(
        path
        for path in BASE.shows.split()
        if path.startswith("/")
        and not path.startswith(("/usr", "/System", "/Library", "/Applications", "/private"))
        and not path.startswith(READABLE)
    ),
)
