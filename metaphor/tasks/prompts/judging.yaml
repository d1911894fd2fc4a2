# One prompt per audit flag. `entailment_word` is the answer that sets the flag.
still_metaphorical:
  instruction: |-
    Decide whether a sentence contains a metaphor, a simile or an idiom: words that are not used in their basic, physical sense. Answer only "yes" or "no".
    Sentence: The deadline is breathing down our necks.
    Is it figurative? yes
    Sentence: We have very little time left.
    Is it figurative? no
    Sentence: The shop closed because it lost money.
    Is it figurative? no
    Sentence: Taxes devoured the shop's profits.
    Is it figurative? yes
  layout: |-
    Sentence: {paraphrase}
    Is it figurative?
  entailment_word: "yes"
  other_word: "no"

label_shift:
  instruction: |-
    Decide whether a paraphrase means the same as the original sentence. The original may be figurative: go by what its writer means. A paraphrase that adds, drops or changes a fact does not mean the same. Answer only "yes" or "no".
    Original: The deadline is breathing down our necks.
    Paraphrase: The deadline is very close.
    Same meaning? yes
    Original: The deadline is breathing down our necks.
    Paraphrase: We missed the deadline.
    Same meaning? no
    Original: Taxes devoured the shop's profits.
    Paraphrase: The shop refused to pay its taxes.
    Same meaning? no
    Original: Taxes devoured the shop's profits.
    Paraphrase: Taxes took most of the shop's profits.
    Same meaning? yes
  layout: |-
    Original: {sentence}
    Paraphrase: {paraphrase}
    Same meaning?
  entailment_word: "no"
  other_word: "yes"
