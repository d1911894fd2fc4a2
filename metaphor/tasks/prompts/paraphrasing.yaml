# `literal` is Table 8 of Sanchez-Bayona and Agerri. The two controls use its structure, so that only the task differs.
literal: |-
  Please, generate a literal paraphrase of this sentence. The sentence contains a metaphorical expression. Your task is to rewrite the sentence so it does not contain any metaphors. The generated sentence must have the same meaning as the original. Please, DO NOT include metaphorical or idiomatic expressions in the generated sentence. Answer only with the literal sentence.

  Original sentence: {sentence}

  Paraphrase:

keep-metaphor: |-
  Please, generate a paraphrase of this sentence. The sentence contains a metaphorical expression. Your task is to rewrite the rest of the sentence in other words, and to keep the metaphorical expression. The generated sentence must have the same meaning as the original. Please, DO NOT remove or explain the metaphor. Answer only with the new sentence.

  Original sentence: {sentence}

  Paraphrase:

other-side: |-
  Please, generate a paraphrase of this sentence. Your task is to rewrite the sentence in other words. The generated sentence must have the same meaning as the original. Please, DO NOT include metaphorical or idiomatic expressions in the generated sentence. Answer only with the new sentence.

  Original sentence: {sentence}

  Paraphrase:
