credit: Sanchez-Bayona and Agerri (2024)
licence: Apache-2.0; XNLI's text is CC BY-NC 4.0
url: https://github.com/elisanchez-beep/metaphorLLM
published: {pairs: 598, fine_tuned_accuracy: 0.7673}
metaphor_in: either
language: en
slices:
  figure: {value: metaphor}
  genre: genre
  negative: {column: gold_label, values: [neutral, contradiction]}
files:
  - path: https://raw.githubusercontent.com/elisanchez-beep/metaphorLLM/5258c0aa2e3e3217ef99d20efb8c4aa913b65273/data/interpretation/meta4xnli/test_met_original_labels.tsv
    sha256: 341d8a3778e7f36304d4d95dd76e074e819202acef9434f35e69c63586ad72d0
    columns: {id: null}
variants:  # These files only repeat `gold`, so each pair keeps its own `source_label`.
  lit:
    path: https://raw.githubusercontent.com/elisanchez-beep/metaphorLLM/5258c0aa2e3e3217ef99d20efb8c4aa913b65273/data/paraphrases/meta4xnli/commandr/15-10-2024_10_13_19.tsv
    sha256: d0f8d5de36a910368c68b814e9482c678c85c21a822da4e0329e097baca64932
    quoted: false
    columns: {gold: null}
  lit-mistral:
    path: https://raw.githubusercontent.com/elisanchez-beep/metaphorLLM/5258c0aa2e3e3217ef99d20efb8c4aa913b65273/data/paraphrases/meta4xnli/mistralinstruct/instruct_15-10-2024_11_14_41.tsv
    sha256: 5c0506697ab94c60d347c967544ed3e2f1a26595c1448f28c51614c7f833c35a
    quoted: false
    columns: {gold: null}
