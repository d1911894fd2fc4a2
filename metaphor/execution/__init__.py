"""Placement of each model, batching of its requests, and the workers that process the batches."""
