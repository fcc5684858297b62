"""Training objectives, one to a file. `protocol.Objective` says what one is."""
