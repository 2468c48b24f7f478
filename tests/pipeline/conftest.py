from tests.support.pipeline_fixtures import any_harness, cli, disable_timed_checkpoints, harness, s3_harness, use_ray  # noqa: F401
