"""Other sandboxes running `true`, each on a policy as near Cerco's default as it allows."""

import json
import platform
import shutil
from pathlib import Path

from timing import command


def command_line_peers(workspace):
    peers = {}
    if srt := shutil.which("srt"):
        peers["srt"] = command(srt, "true", cwd=workspace)
    if codex := shutil.which("codex"):
        # npm's launcher is a Node script; the program itself is the fairer comparison.
        native = next(Path(codex).resolve().parents[2].glob("**/vendor/*/bin/codex"), codex)
        mode = 'sandbox_mode="workspace-write"'
        peers["codex sandbox"] = command(native, "sandbox", "-c", mode, "true", cwd=workspace)
    return peers


def cold_peers(workspace):
    """MXC's package has no command of its own, so it is looked for beside the other npm peers."""
    arch = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
    beside = [Path(found).parents[1] for found in map(shutil.which, ("srt", "codex")) if found]
    programs = [folder / f"@microsoft/mxc-sdk/bin/{arch}/lxc-exec" for folder in beside]
    program = shutil.which("lxc-exec") or next(filter(Path.exists, programs), None)
    if not program:
        return {}
    config = workspace.parent / "mxc.json"
    settings = {
        "version": "1.0.0",
        "containment": "bubblewrap",
        "process": {"commandLine": "true"},
        "filesystem": {"readwritePaths": [str(workspace)]},
    }
    config.write_text(json.dumps(settings))
    return {"MXC lxc-exec": command(program, config, cwd=workspace)}


def library_peers(workspace):
    system = [
        folder for folder in ("/usr", "/bin", "/lib", "/lib64", "/etc") if Path(folder).exists()
    ]
    peers = {}
    try:
        import nono_py
    except ImportError:
        pass
    else:
        capabilities = nono_py.CapabilitySet()
        for folder in system:
            capabilities.allow_path(folder, nono_py.AccessMode.READ)
        capabilities.allow_path(str(workspace), nono_py.AccessMode.READ_WRITE)
        capabilities.block_network()
        peers["nono-py"] = lambda: _require(
            nono_py.sandboxed_exec(capabilities, ["/bin/true"], cwd=str(workspace)).exit_code == 0
        )
    try:
        import sandlock
    except ImportError:
        pass
    else:
        box = sandlock.Sandbox(fs_readable=system, fs_writable=[str(workspace)])
        peers["sandlock"] = lambda: _require(box.run(["/bin/true"]).success)
    return peers


def _require(succeeded):
    if not succeeded:
        raise RuntimeError("`true` failed")
