instruction: ¿Se deduce la hipótesis de la premisa? Responde solo "sí" o "no".
layout: |-
  Premisa: {premise}
  Hipótesis: {hypothesis}
  Respuesta:
entailment_word: sí
other_word: no
examples:
  - {premise: Ana tiene un corazón de oro., hypothesis: Ana es generosa., label: entailment}
  - {premise: El examen fue pan comido., hypothesis: El examen fue difícil., label: not_entailment}
