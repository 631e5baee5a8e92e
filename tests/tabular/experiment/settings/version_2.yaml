version: 2
data: {path: adult.csv, labels: [class]}
model:
  params: {width: 64, depth: 3, dropout: 0.1, bins: {choice: [16, 48]}, frequency: 2}
train: {ema: 0.995}
search: {trials: 4, folds: auto, ensemble: true}
