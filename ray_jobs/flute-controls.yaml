# FLUTE paraphrased by a small local model, with both controls; then evaluated, audited and reported.
datasets: [flute]
paraphrases:
  - {name: smol, model: HuggingFaceTB/SmolLM2-1.7B-Instruct}
  - {name: smol-kept, model: HuggingFaceTB/SmolLM2-1.7B-Instruct, kind: keep-metaphor}
  - {name: smol-other, model: HuggingFaceTB/SmolLM2-1.7B-Instruct, kind: other-side}
models: [facebook/bart-large-mnli]
judge: HuggingFaceTB/SmolLM2-1.7B-Instruct
out: outputs/flute-controls
