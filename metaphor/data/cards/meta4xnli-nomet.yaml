credit: Sanchez-Bayona and Agerri (2024)
licence: Apache-2.0; XNLI's text is CC BY-NC 4.0
url: https://github.com/elisanchez-beep/meta4xnli
metaphor_in: neither
language: en
slices:
  figure: {value: none}
  genre: genre
  negative: {column: gold_label, values: [neutral, contradiction]}
keep: {language: en}
columns: {id: null}
files:
  - path: https://raw.githubusercontent.com/elisanchez-beep/meta4xnli/d83d923d6ccb99362a94fed1495ee9dd2b8b4c2b/data/meta4xnli/interpretation/splits/test_no_met.tsv
    sha256: af89faea50efba6d247414c49ca5555bd77f1673d630f0fe81f6e3500b169519
