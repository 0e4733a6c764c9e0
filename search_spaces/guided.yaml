# Guided adaptation. It uses a second pre-trained model, during training only.
method: guided
guide:
  model: vit_base_patch14_dinov2.lvd142m # vit_small_patch14_dinov2.lvd142m is nearly four times cheaper
adapt:
  lr: 0.01
  backbone_lr_ratio: 0.5
  mixup_alpha: 0.0
search:
  adapt.lr: {log: [0.005, 0.03]}
  adapt.backbone_lr_ratio: {log: [0.2, 1.0]}
  adapt.mixup_alpha: {linear: [0.0, 0.4]}
  adapt.strong: {choice: [false, true]}
  distill.lr: {log: [0.003, 0.03]}
  distill.mixup_alpha: {linear: [0.0, 1.0]}
