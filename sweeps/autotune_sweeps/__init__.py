"""What to tune: sweep files, presets, and readers for models, logs and traces."""
