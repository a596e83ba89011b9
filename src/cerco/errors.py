"""The errors Cerco raises. Each message says what happened and what to do about it."""


class CercoError(Exception):
    """The base of every error that Cerco raises."""


class UsageError(CercoError, ValueError):
    """An argument or flag is wrong."""


class PolicyError(CercoError):
    """A policy cannot be read, or asks for something that is refused."""


class TrustError(PolicyError):
    """A policy inside the workspace needs a person's `cerco trust`."""


class BackendError(CercoError):
    """No backend can enforce the policy on this machine."""


class NoAccountsError(BackendError):
    """This machine can give a disposable sandbox only one user."""


class SandboxError(CercoError):
    """The sandbox could not start a command, or do what was asked of it."""


class SandboxClosedError(SandboxError):
    """The sandbox was closed or has died, so only a new one can run a command."""


class ChangesError(CercoError):
    """Changes could not be recorded, applied or undone."""
