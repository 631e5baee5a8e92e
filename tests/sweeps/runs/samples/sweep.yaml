command: sh train.sh {x} {trial.folder}
metrics: {loss: 'loss=(\S+)'}
params: {x: {choice: [3, 2, 1]}}
search: {sampler: grid}
resources: {gpus: 0}
