"""Engines that call a model through an HTTP API."""
