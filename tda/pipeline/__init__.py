"""Run a job over input files. Sharding, resume and retries are implemented only here."""
