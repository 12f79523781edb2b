"""Pure decisions, shared by jobs and the reconciler: history, observation and time in; actions out."""
