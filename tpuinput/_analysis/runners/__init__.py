"""Runs the offline tools' work in this process, or on Apache Beam.

Both give the same vocabularies, counts and shards. Files are cut at their seek points, so one large
gzip file is one task. The merged counts of all vocabularies return to the process that started the
work, which needs memory for them.

Jobs run one after another, and each waits for its workers to start. `vocabulary`, `statistics` and
`profile` run three, and `vocabulary --extend` a fourth if it must count only some of the rows.
`prepare` runs five, or seven with periods.
"""
