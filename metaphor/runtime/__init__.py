"""Process-level concerns: signals, logging, hardware detection and library settings."""
