from tests.keras.workers import under  # noqa: F401
