credit: Tong et al. (2024)
licence: CC BY 4.0
url: https://github.com/xiaoyuisrain/metaphor-understanding-challenge
label_caveat: munch labels apt paraphrases, which is narrower than entailment, so its fair measure is pairwise accuracy.
metaphor_in: premise
language: en
slices:
  figure: {value: metaphor}
  genre: {column: genre, values: {ACPROSE: academic, FICTION: fiction, NEWS: news}}
  novelty: {column: novelty, bands: [0, 0.25]}
labels: {apt: entailment, inapt: not_entailment}
distinct: true
files:
  - path: https://raw.githubusercontent.com/xiaoyuisrain/metaphor-understanding-challenge/5b78a540705661f49fda693e504250d4a1fc4516/correct_answers/for_judgement.csv
    sha256: 719272cfb54a5575d06bc10422cb526dffa909f8a72a6f0a7bd3b3f11e4ba08a
    pairs:
      - columns: {premise: s0, hypothesis: s1, gold: s1_label}
      - columns: {premise: s0, hypothesis: s2, gold: s2_label}
    metaphor_markup: [<b>, </b>]
    join:
      path: https://raw.githubusercontent.com/xiaoyuisrain/metaphor-understanding-challenge/5b78a540705661f49fda693e504250d4a1fc4516/correct_answers/for_generation.csv
      sha256: f086f8842c4e781a5dc0a3371a61022cfd5d11085c4295106b558927f1a9cbba
      on: {s0_idx: idx}
