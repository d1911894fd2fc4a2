# The sweep of `make run`. It tests whether two small models' accuracy depends on the metaphor or on lexical overlap.
models:
  - HuggingFaceTB/SmolLM2-360M-Instruct
  - google/flan-t5-base
datasets: [sample]
prompts: [qa-few]
variants: [met, lit, probes]
