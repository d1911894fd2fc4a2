credit: Stowe et al. (2022)
licence: Apache-2.0
url: https://github.com/UKPLab/acl2022-impli
metaphor_in: premise
language: en
slices:
  figure: {value: idiom}
header: [premise, hypothesis]
files:
  - path: https://raw.githubusercontent.com/UKPLab/acl2022-impli/d43c272c895c773b311018d51ab65f592c6699bb/idioms/manual_e.tsv
    sha256: 542c23cfba5cd40d043777927ab44f44515f7766a21676f254ea85109c298dc5
    gold: entailment
  - path: https://raw.githubusercontent.com/UKPLab/acl2022-impli/d43c272c895c773b311018d51ab65f592c6699bb/idioms/manual_ne.tsv
    sha256: cfc0104a897631d77747df1f98ed37c2bb619a89a60bbf03f649462ee0a92214
    gold: not_entailment
    slices: {negative: {value: manual}}
  - path: https://raw.githubusercontent.com/UKPLab/acl2022-impli/d43c272c895c773b311018d51ab65f592c6699bb/idioms/manual_antonyms_ne.tsv
    sha256: f7803d1cdcc6f7af00a9c9a7e2bcc7fd96206f7f888ab8b98950a78247de3ce2
    gold: not_entailment
    slices: {negative: {value: antonym}}
