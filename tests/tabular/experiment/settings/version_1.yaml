version: 1
seed: 0
data:
  path: splice.csv
  inputs:                          # exhaustive if given; default: every other column, inferred
    sequence: {type: sequence, alphabet: ACGT}   # or number, category, rank, date, vector, file.py:Encoder
  labels: {junction: category}     # number or category
  meta: [name]                     # carried along, never shown to the model
  split: {validation: 0.15, test: 0.15}          # add group: COLUMN to keep groups together
  # or {column: chrom, validation: [chr8], test: [chr9]}; without lists, the column holds
  # train, validation and test, or 0, 1 and 2. A split or group column is no input by default.
model:
  class: model.py:Net              # default: the built-in mlp (params: width, depth, dropout)
  params:
    width: {choice: [32, 64]}
train:
  epochs: 10
  batch_size: 128                  # global
  optimizer: {name: AdamW, lr: {loguniform: [1e-4, 1e-1]}}   # any of torch.optim
  loss: CrossEntropyLoss           # any of torch.nn, or one per label (see also loss_weights)
  augment:                         # by column, on training batches only
    sequence: [{name: mask, probability: {choice: [0, 0.1]}}]
search:
  trials: 16
  sampler: tpe                     # or random, grid
  pruner: asha                     # or median, none
  metric: val_loss
  folds: 1                         # cross-validation: a trial's metrics are means over folds
  repeats: 1                       # and over this many seeds
  control: false                   # also train the best parameters on shuffled labels
  fuse: false                      # train trials of one shape together, as one vectorised model
resources: {cpus: 1, gpus: auto, workers: 1}     # per worker; gpus may be a fraction;
                                                 # workers > 1 is a data-parallel trial
