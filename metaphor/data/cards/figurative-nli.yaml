credit: Chakrabarty et al. (2021)
licence: none stated
url: https://github.com/tuhinjubcse/Figurative-NLI
published: {pairs: 613, fine_tuned_accuracy: 0.8809}
metaphor_in: premise
substitution: true
language: en
slices:
  figure: {value: metaphor}
files:
  - path: https://raw.githubusercontent.com/tuhinjubcse/Figurative-NLI/c57a9cb2c392831e84d7e5b266de7d8d1255bce6/data/metaphor-entail.json
    sha256: 1deae859710e36580869c18f3ba00e5942f128aa4e1d8cd9a1ab5488a7edbb23
    columns: {id: null}  # Pairs are numbered by position.
variants:  # These files only repeat `gold`, so each pair keeps its own `source_label`.
  lit:
    path: https://raw.githubusercontent.com/elisanchez-beep/metaphorLLM/5258c0aa2e3e3217ef99d20efb8c4aa913b65273/data/paraphrases/figurative-nli/commandr/15-10-2024_10_00_01.tsv
    sha256: dbd35deac44423f7e844168bfe0445c28cfe53655e2daf2d0ebbe4e615f08e50
    quoted: false
    columns: {gold: null}
  lit-mistral:
    path: https://raw.githubusercontent.com/elisanchez-beep/metaphorLLM/5258c0aa2e3e3217ef99d20efb8c4aa913b65273/data/paraphrases/figurative-nli/mistralinstruct/instruct_15-10-2024_12_08_20.tsv
    sha256: 4a638e1123a6d3b72b8d84593bb88b2e978a7a3642b62e811ab8dba1e399eba0
    quoted: false
    columns: {gold: null}
