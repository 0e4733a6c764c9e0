# Sticker. One source model covers every scale and mixup ratio in the search ranges.
method: sticker
source:
  sticker: {scale: [0.1, 0.7], mixup_ratio: [0.2, 0.6]}
adapt:
  lr: 0.003
  temperature: 0.05
  subsidiary_weight: 0.1
  sticker: {scale: 0.25, mixup_ratio: 0.4}
search:
  adapt.lr:
    - {log: [0.001, 0.01], when: {adapt.optimiser: sgd}}
    - {log: [0.0001, 0.001]}
  adapt.backbone_lr_ratio: {log: [0.03, 0.3]}
  adapt.neighbours: {integer: [2, 5], when: {adapt.goal_loss: nrc}}
  adapt.temperature: {log: [0.02, 0.2], when: {adapt.goal_loss: entropy}}
  adapt.subsidiary_weight: {log: [0.01, 1.0], when: {adapt.optimiser: sgd}} # Adam is invariant to it
  adapt.sticker.scale: {linear: [0.25, 0.55]} # from [0.1, 0.4] in section 3.1 to [0.4, 0.7] in Table 5
  adapt.sticker.mixup_ratio: {linear: [0.2, 0.6]}
  distill.lr: {log: [0.003, 0.03]}
  distill.mixup_alpha: {linear: [0.0, 1.0]}
