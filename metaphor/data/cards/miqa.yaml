credit: Comșa et al. (2022)
licence: Apache-2.0
url: https://github.com/google-research/language/tree/master/language/miqa
metaphor_in: premise
language: en
slices:
  figure: {value: metaphor}
files:
  - path: https://raw.githubusercontent.com/google-research/language/865fae65f63ef7e6b2989d4ff8b47f61750415a8/language/miqa/data/metaphor_inference_qa.tsv
    sha256: 0b0a4c2a9691cbd1566dfbf708444f1fde609f947f24dfd6ea2eca21b2784538
    pairs:
      - columns: {premise: metaphorical_premise, hypothesis: metaphorical_conclusion}
        gold: entailment
      - columns: {premise: metaphorical_premise, hypothesis: literal_conclusion}
        gold: not_entailment
      - columns: {premise: literal_premise, hypothesis: literal_conclusion}
        gold: entailment
        metaphor_in: neither
        slices: {figure: {value: none}}
