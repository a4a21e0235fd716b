"""The `batchscope` command: its options, subcommands and terminal output."""
