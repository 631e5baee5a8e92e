# Which of three factors bind at a site, and how much DNA around it must the model see?
#
#   pip install 'feedline[bio]'
#   python generate.py .
#   feedline check experiment.yaml
#   feedline tune experiment.yaml --out run
#   feedline report run
data:
  path: sites.bed
  inputs:
    window: {type: interval, genome: genome.fa, length: {choice: [50, 150]}}
  labels: {"tf_*": multilabel}
  meta: [name]
  split: {column: chrom, validation: [chr7], test: [chr8]}   # Whole chromosomes are held out.
model:
  class: model.py:MotifFinder
  params:
    motifs: {choice: [24, 32]}
    width: {choice: [10, 12]}
train:
  epochs: 8
  batch_size: 64
  optimizer: {name: AdamW, lr: 0.02}
  schedule: cosine
  augment:
    window: [{name: reverse_complement}]
search:
  sampler: grid
  pruner: none
  metric: val_roc_auc   # The mean over the factors.
  control: true         # The best trial is trained again, on shuffled labels.
