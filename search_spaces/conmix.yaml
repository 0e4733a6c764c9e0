# CoNMix. The first trial uses these values, which are the paper's. docs/keys.md lists every key.
method: conmix
adapt:
  lr: 0.003
  lambda1: 4.0 # nuclear norm
  lambda2: 0.2 # refined pseudo labels
  lambda3: 0.2 # consistency
  alpha: 0.9 # PLR
search:
  adapt.lr: {log: [0.002, 0.02]}
  adapt.backbone_lr_ratio: {log: [0.1, 0.7]}
  adapt.lambda1: {log: [1.0, 8.0]}
  adapt.lambda2: {log: [0.05, 1.0]}
  adapt.lambda3: {log: [0.05, 1.0]}
  adapt.alpha: {linear: [0.5, 1.0]}
  distill.lr: {log: [0.003, 0.03]}
  distill.mixup_alpha: {linear: [0.0, 1.0]}
