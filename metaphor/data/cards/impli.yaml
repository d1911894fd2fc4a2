credit: Stowe et al. (2022)
licence: Apache-2.0
url: https://github.com/UKPLab/acl2022-impli
published: {pairs: 668, missing_pairs: {lit-mistral: 5}, fine_tuned_accuracy: 0.8555}
metaphor_in: premise
language: en
slices:
  figure: {value: metaphor}
files:
  - path: https://raw.githubusercontent.com/UKPLab/acl2022-impli/d43c272c895c773b311018d51ab65f592c6699bb/metaphors/manual_e.tsv
    sha256: 69b81a702cc636f5b54b070b2d551d55b5cade593c78af5c4dc44cc74ac55300
    header: [premise, hypothesis]
    gold: entailment
  - path: https://raw.githubusercontent.com/UKPLab/acl2022-impli/d43c272c895c773b311018d51ab65f592c6699bb/metaphors/manual_ne.tsv
    sha256: a877ccfe0dc1b1e6b48537cc1866237a2a4dde1f4277e27afcfc882b3bb8cbe0
    header: [premise, hypothesis]
    gold: not_entailment
variants:
  lit:
    path: https://raw.githubusercontent.com/elisanchez-beep/metaphorLLM/5258c0aa2e3e3217ef99d20efb8c4aa913b65273/data/paraphrases/impli/commandr/15-11-2024_11_10_23.tsv
    sha256: a616d69c8f87f63e7f05fa3543ef604f33c8cb02d2b1a05538f8d4779ccfa776
    quoted: false
  lit-mistral:
    path: https://raw.githubusercontent.com/elisanchez-beep/metaphorLLM/5258c0aa2e3e3217ef99d20efb8c4aa913b65273/data/paraphrases/impli/mistralinstruct/instruct_15-10-2024_12_03_13.tsv
    sha256: ca358bbb76d66b34dd671b49fd0709198de2a9fb094fe63e420921de851779fb
    quoted: false
