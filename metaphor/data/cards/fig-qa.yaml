credit: Liu et al. (2022)
licence: MIT
url: https://github.com/nightingal3/Fig-QA
published:
  pairs: 2188
  fine_tuned_accuracy: 0.9032
  fine_tuned_caveat: This model chose between two endings, an easier task, and is not comparable.
metaphor_in: premise
language: en
slices:
  figure: {value: metaphor or simile}
  knowledge: {flags: {obj: objects, vis: visual, soc: social, cul: cultural}}
files:
  - path: https://raw.githubusercontent.com/nightingal3/Fig-QA/fb638f847fb6ef0f336c6f6fd71a3a5311d0b48b/data/filtered/dev.csv
    sha256: 1de37acbec7f79bf75b2ee1c1e1194636cfd5501e6408aa236e9f08f2a574188
    columns: {premise: startphrase, gold: labels, id: null}
    endings: [ending1, ending2]
    join:
      path: https://raw.githubusercontent.com/nightingal3/Fig-QA/fb638f847fb6ef0f336c6f6fd71a3a5311d0b48b/data/commonsense_annotation/dev.csv
      sha256: 9be6ccc9aa07ecd3ecc0ebc226777176deb53e019b90e03969be54c7f9e5b0b5
      on: [startphrase, ending1, ending2]
variants:
  lit:
    path: https://raw.githubusercontent.com/elisanchez-beep/metaphorLLM/5258c0aa2e3e3217ef99d20efb8c4aa913b65273/data/paraphrases/fig-qa/commandr/15-10-2024_09_53_49.tsv
    sha256: 49b36b6360bd6105ce30b115dbf3dd3b3bdb22f8db1c15101fdf8fca3317feab
    quoted: false
  lit-mistral:
    path: https://raw.githubusercontent.com/elisanchez-beep/metaphorLLM/5258c0aa2e3e3217ef99d20efb8c4aa913b65273/data/paraphrases/fig-qa/mistralinstruct/instruct_15-10-2024_12_24_05.tsv
    sha256: 5111f3d42c99528730e1d87ddf7b0ccdd16a3024e59da020bbc1bf0b94515bc0
    quoted: false
