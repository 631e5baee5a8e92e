# Does a small convolutional model find a planted motif, and what helps it?
#
#   python generate.py sequences.csv
#   feedline check experiment.yaml
#   feedline tune experiment.yaml --out run
#   feedline report run
data:
  path: sequences.csv
  inputs:
    sequence: {type: sequence, alphabet: ACGT}
  labels:
    bound: {type: category, positive: "yes"}
  meta: [name]
  split: {column: chrom, validation: [chr7], test: [chr8]}   # Whole chromosomes are held out.
model:
  class: model.py:MotifFinder
  params:
    motifs: 16
    length: {choice: [3, 12]}
train:
  epochs: 8
  batch_size: 64
  optimizer: {name: AdamW, lr: 0.02}
  schedule: cosine
  augment:
    sequence:
      - {name: reverse_complement, probability: {choice: [0, 0.5]}}
search:
  sampler: grid
  pruner: none
  metric: val_roc_auc
  control: true
