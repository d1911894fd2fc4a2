"""Pure functions from predictions to result tables. They read no run directory and format no numbers."""
