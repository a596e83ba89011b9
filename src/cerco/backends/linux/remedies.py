"""Why a machine lacks namespaces or Landlock, and the exact fix."""

import os

from cerco.host.folders import INSIDE_VARIABLE


def _setting(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


def namespace_remedy(program: str, proc: str = "/proc") -> str:
    if os.environ.get(INSIDE_VARIABLE):
        return "This is already a Cerco sandbox, in which only the landlock backend can nest."
    if _setting(f"{proc}/sys/kernel/apparmor_restrict_unprivileged_userns") == "1":
        profile = (
            f"abi <abi/4.0>,\\nprofile cerco-bwrap {program} flags=(unconfined) {{\\n"
            "  userns,\\n}\\n"
        )
        return (
            "AppArmor keeps user namespaces from programs without a profile. Give bubblewrap one:\n"
            f"printf '{profile}' | sudo tee /etc/apparmor.d/cerco-bwrap\n"
            "sudo apparmor_parser -r /etc/apparmor.d/cerco-bwrap"
        )
    for name, value in (
        ("kernel.unprivileged_userns_clone", "1"),
        ("user.max_user_namespaces", "15000"),
    ):
        if _setting(f"{proc}/sys/{name.replace('.', '/')}") == "0":
            return (
                "User namespaces are switched off. Switch them on:\n"
                f"echo '{name} = {value}' | sudo tee /etc/sysctl.d/60-userns.conf\n"
                "sudo sysctl --system"
            )
    return (
        "A container's defaults usually cause this. Keep to the landlock backend, or start the "
        "container with:\n--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
        "--security-opt systempaths=unconfined"
    )


LANDLOCK_REMEDY = (
    "Landlock needs Linux 5.13 or newer, with `landlock` in /sys/kernel/security/lsm. If it is "
    "missing there, add it to the `lsm=` kernel parameter and reboot."
)
