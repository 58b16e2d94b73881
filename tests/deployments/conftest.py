from tests.flows.conftest import _own_prefect_home, receiver, start  # noqa: F401
