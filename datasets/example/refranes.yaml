credit: model-written and model-labelled; an example, not a benchmark
licence: Apache-2.0
files: refranes.csv
columns: {premise: frase, hypothesis: inferencia, gold: juicio}
labels: {1: entailment, 0: not_entailment}
drop: {estado: borrador}
metaphor_in: premise
