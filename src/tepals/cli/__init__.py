"""The command line: one module per command. Heavy libraries load only when a command runs."""
