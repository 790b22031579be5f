from tests.checks.conftest import folder  # noqa: F401
