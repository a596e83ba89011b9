"""Reads sandbox-exec's arguments, and answers as the profile in them should.

It checks the compiler against `decide`. It is a model of the language, and no evidence about macOS.
"""

import re

_TOKEN = re.compile(r'\s*(#?"[^"]*"|[()]|[^\s()"]+)')


def _forms(text):
    stack, at = [[]], 0
    while at < len(text):
        token = _TOKEN.match(text, at)
        at = token.end()
        if token[1] == "(":
            stack.append([])
        elif token[1] == ")":
            finished = stack.pop()
            stack[-1].append(finished)
        else:
            stack[-1].append(token[1])
    (forms,) = stack
    return forms


class Profile:
    def __init__(self, argv):
        program, flag, self.text, *definitions, end = argv
        assert (program, flag, end) == ("/usr/bin/sandbox-exec", "-p", "--")
        assert set(definitions[::2]) == {"-D"}
        self.parameters = dict(each.split("=", 1) for each in definitions[1::2])
        version, *forms = _forms(self.text)
        assert version == ["version", "1"]
        self._matching = {}
        self.rules = [
            (
                {"allow": True, "deny": False}[verdict],
                [word for word in rest if isinstance(word, str)],
                [form for form in rest if isinstance(form, list) and form[0] != "with"],
            )
            for verdict, *rest in forms
        ]

    def allows(self, operation, target=""):
        """The last match wins; but by some accounts a single operation beats its family, whatever
        the order. A profile must mean the same either way."""
        matches = [
            (name == operation, verdict)
            for verdict, names in self._rules_for(target)
            for name in names
            if name in (operation, "default")
            or (name[-1] == "*" and operation.startswith(name[:-1]))
        ]
        by_order, by_precision = matches[-1][1], sorted(matches, key=lambda m: m[0])[-1][1]
        assert by_order == by_precision, (operation, target)
        return by_order

    def _rules_for(self, target):
        if target not in self._matching:
            self._matching[target] = [
                (verdict, names)
                for verdict, names, filters in self.rules
                if not filters or any(self._matches(each, target) for each in filters)
            ]
        return self._matching[target]

    def _value(self, form):
        return self.parameters[form[1][1:-1]] if form[0] == "param" else form.lstrip("#")[1:-1]

    def _matches(self, form, target):
        if form[0] == "subpath":
            return f"{target}/".startswith(self._value(form[1]).rstrip("/") + "/")
        match form:
            case ["require-all", *parts]:
                return all(self._matches(part, target) for part in parts)
            case ["remote" | "local", "unix-socket", inner]:
                return target.startswith("/") and self._matches(inner, target)
            case ["remote" | "local", "tcp", value]:
                return target == f"tcp {self._value(value)}"
            case ["literal" | "path-literal" | "global-name" | "sysctl-name", value]:
                return target == self._value(value)
            case ["mac-policy-name" | "iokit-registry-entry-class", value]:
                return target == self._value(value)
            case ["sysctl-name-prefix" | "ipc-posix-name-prefix", value]:
                return target.startswith(self._value(value))
            case ["regex" | "global-name-regex", value]:
                return bool(re.search(self._value(value).replace("|$)", r"|\Z)"), target))
            case ["target" | "ioctl-command" | "fcntl-command" | "socket-domain", *words]:
                return target in words
            case ["xpc-service-name-prefix", value]:
                return target.startswith(f"xpc {self._value(value)}")
            case ["vnode-type", "DIRECTORY"]:
                return target.endswith("/")
            case ["extension", _]:
                return False  # only the kernel gives one
        raise AssertionError(f"unknown filter: {form}")
