from tests.flows.conftest import receiver, start  # noqa: F401
