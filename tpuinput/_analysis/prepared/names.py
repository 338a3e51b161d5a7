"""The names in a prepared folder."""

CONFIG_FILE, DATA_FOLDER, LIMITS_FILE = "config.toml", "data", "limits.json"
MAX_SHARDS = 99_999  # Of one run. A shard's name has five digits.
