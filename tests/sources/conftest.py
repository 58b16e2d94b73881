import pytest

from tests.sources.buckets import Bucket


@pytest.fixture
def bucket(proxy, s3_server):
    """Its own requests go past the proxy, which so sees only ckptflow's."""
    return Bucket(proxy.location, s3_server)


@pytest.fixture
def save(bucket, trainer):
    """Save these steps into the bucket's `exp`, and return its URI."""

    def save(*steps, **options):
        for step in steps:
            bucket.upload(trainer.save(step, **options).folder, "exp", f"checkpoint-{step}")
        return f"{bucket.uri}/exp"

    return save
