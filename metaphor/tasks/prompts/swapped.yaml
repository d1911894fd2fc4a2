# The five prompts of table7.yaml, with their two labels and their examples in the other order.
nli-zero-swapped:
  instruction: |-
    Say which is the inference relationship between these two sentences. Please, answer between "other" or "entailment".
  layout: "{premise} -> {hypothesis}:"
  entailment_word: entailment
  other_word: other

nli-few-swapped:
  instruction: |-
    Say which is the inference relationship between these two sentences. Please, answer between "other" or "entailment".
    Here you have some examples: My heart is broken -> I am happy: other.
    I am open -> I am friendly: entailment.
  layout: "{premise} -> {hypothesis}:"
  entailment_word: entailment
  other_word: other

qa-zero-swapped:
  instruction: |-
    Are these two sentences entailed? Please, answer between "no" or "yes".
  layout: "{premise} -> {hypothesis}:"
  entailment_word: "yes"
  other_word: "no"

qa-few-swapped:
  instruction: |-
    Are these two sentences entailed? Please, answer between "no" or "yes". Here you have some examples:
    My heart is broken -> I am happy: no.
    I am open -> I am friendly: yes.
  layout: "{premise} -> {hypothesis}:"
  entailment_word: "yes"
  other_word: "no"

cot-swapped:
  instruction: |-
    You are an expert linguist and your task is to annotate sentences for the task of Natural Language Inference. This task consists in determining if a first sentence (premise) entails or not the second sentence (hypothesis). Please, limit your answer to "no" or "yes".
    Here you have a few examples:
    Premise: My heart is broken.
    Hypothesis: I am happy.
    Answer: no
    Premise: I am an open person.
    Hypothesis: I am friendly.
    Answer: yes.
  layout: |-
    Premise: {premise}
    Hypothesis: {hypothesis}
    Answer:
  entailment_word: "yes"
  other_word: "no"
