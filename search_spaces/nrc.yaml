method: nrc
adapt:
  lr: 0.001
  neighbours: 3
  expanded: 2
search:
  adapt.lr: {log: [0.0005, 0.03]}
  adapt.neighbours: {integer: [2, 6]}
  adapt.expanded: {integer: [2, 5]}
  distill.lr: {log: [0.003, 0.03]}
  distill.mixup_alpha: {linear: [0.0, 1.0]}
