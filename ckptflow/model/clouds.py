"""The kinds of bucket."""

CLOUDS = {"s3": "s3", "gs": "gcs", "az": "azure"}  # by scheme, its package under stores/
SCHEMES = tuple(f"{scheme}://" for scheme in CLOUDS)
