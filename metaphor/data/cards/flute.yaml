credit: Chakrabarty et al. (2022)
licence: none stated
url: https://github.com/tuhinjubcse/model-in-the-loop-fig-lang
published: {pairs: 248, fine_tuned_accuracy: 0.8180}
metaphor_in: hypothesis
substitution: true
language: en
slices:
  figure: {value: metaphor}
files:
  - path: https://raw.githubusercontent.com/tuhinjubcse/model-in-the-loop-fig-lang/43a0616f9a6d92575182db17325608339b9ead51/testgolddata/metaphor_test.jsonl
    sha256: ef7ea08bfeb1693ded667c6b486f932767446d8c02e154ce44adc8e0eca96e8c
    columns: {id: null}  # Pairs are numbered by position.
variants:  # These files only repeat `gold`, so each pair keeps its own `source_label`.
  lit:
    path: https://raw.githubusercontent.com/elisanchez-beep/metaphorLLM/5258c0aa2e3e3217ef99d20efb8c4aa913b65273/data/paraphrases/flute/commandr/15-10-2024_10_03_13.tsv
    sha256: 53b8810572415c0eb480cd408f41d4b4989787ee3d93aed0415a29b6225908d6
    quoted: false
    columns: {gold: null}
  lit-mistral:
    path: https://raw.githubusercontent.com/elisanchez-beep/metaphorLLM/5258c0aa2e3e3217ef99d20efb8c4aa913b65273/data/paraphrases/flute/mistralinstruct/instruct_15-10-2024_12_03_11.tsv
    sha256: c3108606169ad4c0883c4fe7537d41d6baf88ccf0d06d4f80a81b1cc8a6d786c
    quoted: false
    columns: {gold: null}
