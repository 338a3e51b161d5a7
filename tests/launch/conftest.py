from tests.train.jobs import job_files  # noqa: F401
