"""File storage on local disks and object stores, and the cache directory."""
