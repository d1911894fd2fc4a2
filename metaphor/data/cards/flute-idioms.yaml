credit: Chakrabarty et al. (2022)
licence: none stated
url: https://github.com/tuhinjubcse/model-in-the-loop-fig-lang
metaphor_in: hypothesis
language: en
slices:
  figure: {value: idiom}
files:
  - path: https://raw.githubusercontent.com/tuhinjubcse/model-in-the-loop-fig-lang/43a0616f9a6d92575182db17325608339b9ead51/testgolddata/idiom_test.jsonl
    sha256: e2d70a74708b6f579564b33ffe0568ddbfa26632f45e95d1780c1dfd61aff94a
    columns: {id: null}  # Pairs are numbered by position.
