# The five prompts of Table 7 in Sanchez-Bayona and Agerri, with straight double quotes.
nli-zero:
  instruction: |-
    Say which is the inference relationship between these two sentences. Please, answer between "entailment" or "other".
  layout: "{premise} -> {hypothesis}:"
  entailment_word: entailment
  other_word: other

nli-few:
  instruction: |-
    Say which is the inference relationship between these two sentences. Please, answer between "entailment" or "other".
    Here you have some examples: I am open -> I am friendly: entailment.
    My heart is broken -> I am happy: other.
  layout: "{premise} -> {hypothesis}:"
  entailment_word: entailment
  other_word: other

qa-zero:
  instruction: |-
    Are these two sentences entailed? Please, answer between "yes" or "no".
  layout: "{premise} -> {hypothesis}:"
  entailment_word: "yes"
  other_word: "no"

qa-few:
  instruction: |-
    Are these two sentences entailed? Please, answer between "yes" or "no". Here you have some examples:
    I am open -> I am friendly: yes.
    My heart is broken -> I am happy: no.
  layout: "{premise} -> {hypothesis}:"
  entailment_word: "yes"
  other_word: "no"

cot:
  instruction: |-
    You are an expert linguist and your task is to annotate sentences for the task of Natural Language Inference. This task consists in determining if a first sentence (premise) entails or not the second sentence (hypothesis). Please, limit your answer to "yes" or "no".
    Here you have a few examples:
    Premise: I am an open person.
    Hypothesis: I am friendly.
    Answer: yes
    Premise: My heart is broken.
    Hypothesis: I am happy.
    Answer: no.
  layout: |-
    Premise: {premise}
    Hypothesis: {hypothesis}
    Answer:
  entailment_word: "yes"
  other_word: "no"
