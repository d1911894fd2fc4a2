credit: Chakrabarty et al. (2021)
licence: none stated
url: https://github.com/tuhinjubcse/Figurative-NLI
metaphor_in: premise
language: en
slices:
  figure: {value: simile}
files:
  - path: https://raw.githubusercontent.com/tuhinjubcse/Figurative-NLI/c57a9cb2c392831e84d7e5b266de7d8d1255bce6/data/simile-entail.json
    sha256: 5f05b45a98821372566a24a4c3eba6bbea7e56af7db702b62f527b505d294de7
