"""The executor that runs workers as Ray Data actors, on a cluster or on an embedded Ray instance."""
