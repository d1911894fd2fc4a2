credit: Sanchez-Bayona and Agerri (2024)
licence: Apache-2.0; XNLI's text is CC BY-NC 4.0
url: https://github.com/elisanchez-beep/meta4xnli
metaphor_in: either
language: es
slices:
  figure: {value: metaphor}
  genre: genre
  negative: {column: gold_label, values: [neutral, contradiction]}
echo: "La lista de ortografía tiene estas palabras: {words}."  # This sentence is model-written.
keep: {language: es}
columns: {id: null}
files:
  - path: https://raw.githubusercontent.com/elisanchez-beep/meta4xnli/d83d923d6ccb99362a94fed1495ee9dd2b8b4c2b/data/meta4xnli/interpretation/splits/test_met.tsv
    sha256: 0857df22bcfdaca557b8ad239d9b0ec90613496f29790c42887ba1e95039678f
