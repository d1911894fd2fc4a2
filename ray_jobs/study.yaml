# The study in docs/findings.md. That page gives the second command, which adds two more prompts.
models:
  - {model: facebook/bart-large-mnli, name: BART-MNLI}
  - {model: google/flan-t5-base, name: Flan-T5-base}
  - {model: HuggingFaceTB/SmolLM2-135M-Instruct, name: SmolLM2-135M}
  - {model: HuggingFaceTB/SmolLM2-360M-Instruct, name: SmolLM2-360M}
  - {model: HuggingFaceTB/SmolLM2-360M, name: SmolLM2-360M-base}
  - {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, name: SmolLM2-1.7B, limit: 40}
  - {model: allenai/OLMo-2-0425-1B-Instruct, name: OLMo-2-1B, limit: 40}
datasets: [paper, munch, flute-idioms, flute-similes]
variants: [met, lit, echo, decoy]
prompts: [qa-few]
limit: 100
dtype: float32
out: outputs/study
