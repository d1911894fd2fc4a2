"""Table definitions, and their Markdown and LaTeX formats."""
