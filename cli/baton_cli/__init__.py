"""The `baton` command and the local supervisor."""
