"""Engines that load model weights in the worker process."""
