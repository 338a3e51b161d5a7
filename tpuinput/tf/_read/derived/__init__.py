"""Features that are computed: buckets, parts of a time, and crosses."""
