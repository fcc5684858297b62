"""The command line: options, sweeps and launchers."""
