# It does not mention metaphor, so that it suits a literal variant just as well.
explain:
  instruction: |-
    Decide whether the premise entails the hypothesis. First explain in one or two sentences what each of them means. Then end with a last line that is exactly "Final answer: yes" or "Final answer: no".
  layout: |-
    Premise: {premise}
    Hypothesis: {hypothesis}
    Explanation:
  entailment_word: "yes"
  other_word: "no"
  max_tokens: 256
