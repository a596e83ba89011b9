from approvals.conftest import office  # noqa: F401
