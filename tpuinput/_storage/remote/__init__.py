"""Reading from a store where each request takes tens of milliseconds."""

REQUESTS_AT_ONCE = 64
