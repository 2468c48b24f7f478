"""Storage on S3, or any store that implements its API, through boto3."""

from tda.io.storage.s3.storage import S3Storage

__all__ = ["S3Storage"]
