"""The command line. Slow imports happen inside the commands, so that `--help` is quick."""
