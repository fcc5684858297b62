"""Settings presets, shipped as `robustnets.conf`."""
