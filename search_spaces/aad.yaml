method: aad
adapt:
  lr: 0.001
  neighbours: 3
  beta: 1.0
search:
  adapt.lr: {log: [0.0005, 0.03]}
  adapt.neighbours: {integer: [2, 6]}
  adapt.beta: {linear: [0.0, 2.0]}
  distill.lr: {log: [0.003, 0.03]}
  distill.mixup_alpha: {linear: [0.0, 1.0]}
