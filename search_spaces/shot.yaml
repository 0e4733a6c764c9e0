method: shot
adapt:
  lr: 0.01
  pseudo_label_weight: 0.3
search:
  adapt.lr: {log: [0.002, 0.05]}
  adapt.pseudo_label_weight: {log: [0.05, 1.0]}
  distill.lr: {log: [0.003, 0.03]}
  distill.mixup_alpha: {linear: [0.0, 1.0]}
