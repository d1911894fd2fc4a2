credit: Chakrabarty et al. (2022)
licence: none stated
url: https://github.com/tuhinjubcse/model-in-the-loop-fig-lang
metaphor_in: hypothesis
language: en
slices:
  figure: {value: simile}
files:
  - path: https://raw.githubusercontent.com/tuhinjubcse/model-in-the-loop-fig-lang/43a0616f9a6d92575182db17325608339b9ead51/testgolddata/simile_test.jsonl
    sha256: 7b7b57574d2c2af62615614f86c8613dbf3c8a7e81a412980e3d1b3f99f0267f
    columns: {id: null}  # Pairs are numbered by position.
