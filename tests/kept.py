"""Named sandboxes on a desk."""

import contextlib
import json
import textwrap

from desk import Desk


class Kept:
    """A named sandbox, stopped at the end of a `with` block."""

    def __init__(self, desk, *flags, name="box", **options):
        self.desk, self.name = desk, name
        backend = ("--backend", desk.backend) if desk.backend else ()
        self.started = desk.cerco("start", name, *backend, *flags, **options)
        assert self.started.returncode == 0, self.started.stderr

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.desk.cerco("stop", self.name)

    def command(self, script, *flags):
        script = "echo started-$((6 * 7))\n" + textwrap.dedent(script)
        return self.desk.command("exec", self.name, *flags, "--", "sh", "-c", script)

    def sh(self, script, *flags, **options):
        """Run a script inside, with proof that it started."""
        result = self.desk.host(*self.command(script, *flags), **options)
        assert result.stdout.startswith("started-42\n"), result.stderr
        result.stdout = result.stdout.removeprefix("started-42\n")
        return result

    def background(self, script):
        process = self.desk.start(self.command(script))
        assert process.stdout.readline() == "started-42\n", process.communicate()[1]
        return process

    def status(self):
        listed = json.loads(self.desk.cerco("ps", "--json").stdout)
        return next((each for each in listed if each["name"] == self.name), None)


class ExecDesk(Desk):
    """Its `cerco run` is `cerco exec`, so that one test holds both to the same behaviour."""

    box = None

    def __exit__(self, *details):
        with contextlib.ExitStack() as stack:
            stack.callback(super().__exit__, *details)
            if self.box:
                self.box.__exit__()

    def command(self, *args):
        if args[:1] == ("shell",):
            args = ("run", "--", "/bin/bash")
        if args[:1] != ("run",):
            return super().command(*args)
        self.box = self.box or Kept(self)
        return super().command("exec", "box", *args[1:])
